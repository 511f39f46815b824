# Megatron's own blockwise FP8 on Hopper, through a step: four layers of Qwen3-30B-A3B, with FP8
# experts in the inner two. `stock` is not batch-invariant, so this fails, and reports by how much.
model:
  name: qwen3-30b-a3b
  layers: 4
steps: 1
sampling:
  max_new_tokens: 8
precision:
  recipe: routed-experts-blockwise
  first_layers_bf16: 1
  last_layers_bf16: 1
generation:
  engine: megatron
  stack: stock
training:
  engine: megatron
  stack: stock
