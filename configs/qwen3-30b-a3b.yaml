# The full shape of Qwen3-30B-A3B, with synthetic weights: about 61 GB in BF16.
model:
  name: qwen3-30b-a3b
