# vLLM with CUDA graphs against Megatron-Core, on the full shape of Qwen3-30B-A3B.
# The engines take turns on one 80 GB GPU.
model:
  name: qwen3-30b-a3b
suite: standard
generation:
  engine: vllm
training:
  engine: megatron
