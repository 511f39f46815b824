# SGLang with CUDA graphs against Megatron-Core, on the full shape of Qwen3-8B. About 35 GB.
model:
  name: qwen3-8b
suite: standard
generation:
  engine: sglang
training:
  engine: megatron
