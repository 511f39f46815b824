# Qwen3-30B-A3B at EP8/TP1, on eight GPUs. Ranks that share one are slow: set model.layers=2.
model:
  name: qwen3-30b-a3b
placement: colocated
generation:
  engine: megatron
  layout: {ep: 8}
  options:
    buffer_size_gb: 0.5
training:
  engine: megatron
  layout: {ep: 8}
