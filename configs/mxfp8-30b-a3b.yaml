# Qwen3-30B-A3B in Megatron-Core, with CUDA graphs, on one 80 GB GPU. The routed experts are in
# MXFP8, but for those of the first 2 and the last 4 layers.
model:
  name: qwen3-30b-a3b
placement: colocated
precision:
  recipe: routed-experts-mxfp8
  first_layers_bf16: 2
  last_layers_bf16: 4
generation:
  engine: megatron
training:
  engine: megatron
