# vLLM with CUDA graphs against Megatron-Core, on the full shape of Qwen3-30B-A3B.
# The engines take turns on one 80 GB GPU.
model:
  name: qwen3-30b-a3b
suite: standard
generation:
  engine: vllm
  options:
    # Each size takes most of a second to capture, and vLLM's default has 51.
    cudagraph_capture_sizes: [1, 8, 16, 32, 64, 160, 320]
training:
  engine: megatron
