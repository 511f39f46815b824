# What `certify run` does with no arguments: SmolLM2-135M-Instruct on Transformers.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
