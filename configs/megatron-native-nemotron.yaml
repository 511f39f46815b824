# Megatron's own hybrid stack in batch_invariant_mode, on six layers of Nemotron-3-Nano. It needs
# Transformer Engine, FlashAttention 3 or 4, mamba-ssm and causal-conv1d.
model:
  name: nemotron-3-nano
  layers: 6
placement: colocated
generation:
  engine: megatron
  stack: native
  options:
    env: {CUBLAS_WORKSPACE_CONFIG: ":0:0"}
training:
  engine: megatron
  stack: native
  options:
    env: {CUBLAS_WORKSPACE_CONFIG: ":0:0"}
