# A four-layer Qwen3-MoE with synthetic weights: 16 experts, 4 a token. It needs no download.
model:
  name: tiny-moe
