# vLLM against FSDP2 on two ranks, through two updates. It needs a GPU.
model:
  name: qwen3-30b-a3b
  layers: 4
steps: 2
generation:
  engine: vllm
  options:
    cudagraph_capture_sizes: [1, 8, 16, 64]
training:
  engine: fsdp
  layout: {dp: 2}
