# vLLM with CUDA graphs against Transformers, on the full shape of GPT-OSS-20B.
# The engines take turns on one 80 GB GPU.
model:
  name: gpt-oss-20b
suite: standard
generation:
  engine: vllm
  options:
    cudagraph_capture_sizes: [1, 8, 16, 32, 64, 160, 320]
training:
  engine: transformers
