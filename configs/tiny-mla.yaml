# A four-layer DeepSeek-V3 with synthetic weights: latent attention and MoE. No download.
model:
  name: tiny-mla
