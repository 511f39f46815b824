# A four-layer Qwen3 with synthetic weights. It needs no download.
model:
  name: tiny-dense
