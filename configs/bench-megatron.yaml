# For `certify bench`: Megatron's forward and backward passes over 4,096 tokens, on 12 layers of
# Qwen3-8B, or with model.name=qwen3-30b-a3b.
model:
  name: qwen3-8b
  layers: 12
training:
  engine: megatron
bench:
  roles: [training]
  training_batch: 2
  training_tokens: 2048
