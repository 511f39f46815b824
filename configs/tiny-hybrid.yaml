# An eight-layer Nemotron-H with synthetic weights: Mamba2, attention, MLP and MoE. No download.
model:
  name: tiny-hybrid
