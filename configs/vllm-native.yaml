# vLLM's own VLLM_BATCH_INVARIANT=1, without torch.compile, on a GPU. No trainer has its kernels,
# so this fails. `tokens.generation_drift` says whether vLLM agrees with itself.
model:
  name: qwen3-8b
  layers: 4
suite: standard
generation:
  engine: vllm
  stack: native
  options:
    compilation_config: {mode: 0, cudagraph_mode: FULL_DECODE_ONLY}
training:
  engine: megatron
