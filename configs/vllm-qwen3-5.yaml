# vLLM with CUDA graphs against Transformers, on 24 layers of Qwen3.5-35B-A3B.
# The engines take turns on one 80 GB GPU.
model:
  name: qwen3.5-35b-a3b
  layers: 24  # Each has 1.7 GB of weights, and 0.7 GB of cache for the largest batch.
suite: standard
generation:
  engine: vllm
  options:
    cudagraph_capture_sizes: [1, 8, 16, 32, 64, 160, 320]
training:
  engine: transformers
