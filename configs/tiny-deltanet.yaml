# A four-layer Qwen3.5 with synthetic weights: the gated delta rule, attention and MoE. No download.
model:
  name: tiny-deltanet
