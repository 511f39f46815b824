# The full shape of Qwen3-8B, with synthetic weights: about 16 GB in BF16.
model:
  name: qwen3-8b
