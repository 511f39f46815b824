# vLLM with CUDA graphs against Transformers, on four layers of DeepSeek-V3.
# The engines take turns on one 80 GB GPU.
model:
  name: deepseek-v3
  layers: 4  # Three are dense. An MoE layer has 23 GB of weights.
suite: standard
generation:
  engine: vllm
  options:
    cudagraph_capture_sizes: [1, 8, 16, 32, 64, 160, 320]
training:
  engine: transformers
