# A parent in the manner of NeMo RL's: it has keys for every back end, and most are not in use.
grpo:
  seed: 7
  async_grpo: {enabled: false}
loss_fn:
  force_on_policy_ratio: false
policy:
  model_name: acme/sparse-30B-A3B
  tokenizer:
    name: ${policy.model_name}
  precision: bfloat16
  train_micro_batch_size: 2
  logprob_batch_size: ${mul:${policy.train_micro_batch_size}, 3}
  max_total_sequence_length: 4096
  sequence_packing: {enabled: false, algorithm: first_fit}
  dtensor_cfg: {enabled: false, tensor_parallel_size: 1}
  megatron_cfg:
    enabled: true
    tensor_model_parallel_size: 1
    pipeline_model_parallel_size: 1
    expert_model_parallel_size: 8
    context_parallel_size: 1
    sequence_parallel: false
    pipeline_dtype: ${policy.precision}
    moe_router_dtype: fp32
    moe_permute_fusion: true
    bias_activation_fusion: true
    fp8_cfg: {enabled: false, fp8_recipe: blockwise}
    optimizer: {lr: 2e-6, adam_eps: 1e-8}
    env_vars: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:False"}
  generation:
    backend: megatron
    max_new_tokens: ${policy.max_total_sequence_length}
    temperature: 1.0
    top_p: 1.0
    top_k: null
    val_temperature: ${.temperature}
    colocated: {enabled: true}
    mcore_generation_config:
      cuda_graph_impl: none
      enable_chunked_prefill: true
      enable_prefix_caching: false
      buffer_size_gb: 12
    vllm_cfg:
      precision: ${policy.precision}
      kv_cache_dtype: auto
      logprobs_mode: processed_logprobs
      tensor_parallel_size: 4
      enforce_eager: true
      gpu_memory_utilization: 0.5
    vllm_kwargs: {}
data:
  cache: ${oc.env:A_VARIABLE_THAT_NOBODY_SETS}
cluster: {num_nodes: 4, gpus_per_node: 8}
