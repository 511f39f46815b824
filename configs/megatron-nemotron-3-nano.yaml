# The full shape of Nemotron-3-Nano in Megatron's HybridModel, on one 80 GB GPU, with CUDA graphs.
model:
  name: nemotron-3-nano
placement: colocated
sampling:
  max_new_tokens: 8
generation:
  engine: megatron
  options:
    use_cuda_graphs_for_non_decode_steps: false  # Far fewer graphs to capture.
training:
  engine: megatron
