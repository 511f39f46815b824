# Two GRPO steps on a CPU, with the routed experts of the two inner layers in MXFP8.
model:
  name: tiny-moe
steps: 2
precision:
  recipe: routed-experts-mxfp8
  first_layers_bf16: 1
  last_layers_bf16: 1
