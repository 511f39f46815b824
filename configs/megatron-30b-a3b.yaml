# The full shape of Qwen3-30B-A3B in Megatron-Core, on one 80 GB GPU, with CUDA graphs.
model:
  name: qwen3-30b-a3b
placement: colocated
generation:
  engine: megatron
training:
  engine: megatron
