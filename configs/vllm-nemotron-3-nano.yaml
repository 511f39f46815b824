# vLLM with CUDA graphs against Megatron-Core, on the full shape of Nemotron-3-Nano.
# The engines take turns on one 80 GB GPU.
model:
  name: nemotron-3-nano
generation:
  engine: vllm
training:
  engine: megatron
