# Qwen3-30B-A3B in Megatron-Core, with CUDA graphs, on one 80 GB GPU. The routed experts are in
# MXFP8, but for those of the first 2 and the last 4 layers.
model:
  name: qwen3-30b-a3b
placement: colocated
sampling:
  max_new_tokens: 8
precision:
  recipe: routed-experts-mxfp8
  first_layers_bf16: 2
  last_layers_bf16: 4
generation:
  engine: megatron
  options:
    use_cuda_graphs_for_non_decode_steps: false  # 4 graphs to capture, instead of 38
training:
  engine: megatron
