# vLLM with CUDA graphs against Megatron-Core, on the full shape of Nemotron-3-Nano.
# The engines take turns on one 80 GB GPU.
model:
  name: nemotron-3-nano
sampling:
  max_new_tokens: 8
generation:
  engine: vllm
  options:
    cudagraph_capture_sizes: [1, 8, 16, 64]  # Each size takes most of a second to capture.
training:
  engine: megatron
