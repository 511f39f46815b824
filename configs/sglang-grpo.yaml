# Two GRPO steps in Megatron-Core, each followed by a refit of SGLang. It runs on a CPU too.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 2
generation:
  engine: sglang
training:
  engine: megatron
