# vLLM with CUDA graphs against Megatron-Core, on the full shape of Qwen3-8B. About 30 GB.
model:
  name: qwen3-8b
suite: standard
generation:
  engine: vllm
training:
  engine: megatron
