# The full shape of Nemotron-3-Nano in Megatron's HybridModel, on one 80 GB GPU, with CUDA graphs.
model:
  name: nemotron-3-nano
placement: colocated
generation:
  engine: megatron
training:
  engine: megatron
