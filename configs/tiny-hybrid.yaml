# A six-layer Nemotron-H with synthetic weights: Mamba2, attention, MLP and MoE layers. No download.
model:
  name: tiny-hybrid
