# Two GRPO steps at TP1/EP4 on six layers of Qwen3-30B-A3B, four of them with MXFP8 experts.
# It is for four GPUs. Ranks that share one need model.layers=3.
model:
  name: qwen3-30b-a3b
  layers: 6
placement: colocated
steps: 2
sampling:
  max_new_tokens: 4
precision:
  recipe: routed-experts-mxfp8
  first_layers_bf16: 1
  last_layers_bf16: 1
generation:
  engine: megatron
  layout: {ep: 4}
  options:
    buffer_size_gb: 0.5
training:
  engine: megatron
  layout: {ep: 4}
