# Two GRPO steps in Megatron-Core, each followed by a refit of vLLM. It runs on a CPU too.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 2
generation:
  engine: vllm
training:
  engine: megatron
