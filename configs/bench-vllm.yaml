# For `certify bench`: vLLM's generation on the full shape of Qwen3-8B, or with
# model.name=qwen3-30b-a3b. vLLM 0.35.0 cannot use torch.compile on torch 2.11: on a later torch,
# set both `mode`s to 3, so that the baselines are at their fastest.
model:
  name: qwen3-8b
generation:
  engine: vllm
  options:
    max_model_len: 1024
    cudagraph_capture_sizes: [8, 256]  # Keep these equal to the batch sizes.
bench:
  roles: [generation]
  batch_sizes: [256, 8]
  prompt_tokens: 128
  new_tokens: 128
  stock:
    generation:
      options:
        compilation_config: {mode: 0, cudagraph_mode: FULL_DECODE_ONLY}
  native:
    generation:
      options:
        compilation_config: {mode: 0, cudagraph_mode: FULL_DECODE_ONLY}
