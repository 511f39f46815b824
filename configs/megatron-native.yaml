# Megatron's own batch_invariant_mode, which needs Transformer Engine. Remove the `kernels` where
# FlashAttention 3 or 4 is installed. Without the `env`, or with SwiGLU experts, 0.21.0 fails.
model:
  name: qwen3-8b
  layers: 4
placement: colocated
generation:
  engine: megatron
  stack: native
  kernels: {attention: "harnesses.kernels:attention"}
  options:
    env: {CUBLAS_WORKSPACE_CONFIG: ":0:0"}
    materialize_only_last_token_logits: false  # As when Megatron returns logprobs.
training:
  engine: megatron
  stack: native
  kernels: {attention: "harnesses.kernels:attention"}
  options:
    env: {CUBLAS_WORKSPACE_CONFIG: ":0:0"}
