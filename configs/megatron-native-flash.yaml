# Megatron's own batch_invariant_mode with no substitute. It needs Transformer Engine, and
# FlashAttention 3 or 4. Without the `env`, or with SwiGLU experts, 0.21.0 fails.
model:
  name: qwen3-8b
  layers: 4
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
