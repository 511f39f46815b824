# 18 GRPO steps on four layers of Qwen3-30B-A3B. With Adam's state, that takes about 60 GB.
model:
  name: qwen3-30b-a3b
  layers: 4
placement: colocated
steps: 18
sampling:
  max_new_tokens: 16
generation:
  engine: megatron
training:
  engine: megatron
