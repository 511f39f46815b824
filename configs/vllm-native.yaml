# vLLM's own VLLM_BATCH_INVARIANT=1 on a GPU, without torch.compile or CUDA graphs. No trainer has
# its kernels, so this fails. `tokens.generation_drift` says whether vLLM agrees with itself.
model:
  name: qwen3-8b
  layers: 3
# Another order of summation in a norm moves few rows, so try many.
suite: standard
generation:
  engine: vllm
  stack: native
  options:
    enforce_eager: true
training:
  engine: megatron
