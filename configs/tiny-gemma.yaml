# A four-layer Gemma 3 with synthetic weights: windows, GeGLU and two RoPE tables. No download.
model:
  name: tiny-gemma
