"""The keys of TRL's configs and of `TrainingArguments` that cannot change a logprob."""

DATA = """
    shuffle_dataset accelerator_config auto_find_batch_size data_seed dataloader_* dataset*
    ignore_data_skip label_names length_column_name max_tool_calling_iterations num_generations*
    remove_unused_columns seed streaming test_split_size train_sampling_strategy
"""
LOSS = """
    average_tokens_across_devices beta delta entropy_* epsilon* importance_sampling_level
    label_smoothing_factor loss_type mask_truncated_completions multi_objective_aggregation
    num_iterations off_policy_mask_threshold ref_model_* reward_* router_aux_loss_coef sapo_*
    scale_rewards sync_ref_model top_entropy_quantile use_adaptive_entropy use_bias_correction_kl
    vespo_* vllm_importance_sampling_*
"""
UPDATE = """
    activation_checkpointing* adam_* generation_batch_size gradient_* learning_rate lr_scheduler_*
    max_grad_norm max_steps num_train_epochs optim* steps_per_generation warmup_* weight_decay
"""
PROCESSES = """
    ddp_* ds3_gather_for_generation fsdp_* full_determinism ignore_bias_buffers local_rank
    machine_rank main_process_* no_cuda num_machines rdzv_* torch_empty_cache_steps
    trust_remote_code use_cache use_cpu vllm_device vllm_enable_sleep_mode vllm_group_port
    vllm_server_*
"""
RECORDS = """
    *_eval *_for_best_model *_for_metrics batch_eval_metrics debug disable_tqdm do_*
    enable_jit_checkpoint eval_* greater_is_better hub_* include_* load_best_model_at_end log_*
    logging_* num_completions_to_print output_dir overwrite_* per_device_eval_batch_size
    prediction_loss_only project push_to_hub* report_to restore_callback_states_from_checkpoint
    resume_from_checkpoint run_name save_* skip_memory_metrics trackio_* wandb_*
"""
# Rewards and benchmarks of Open R1's script.
OPEN_R1 = """
    *_router_url benchmarks callbacks code_* cosine_* ioi_provider max_completion_len
    parallel_code_exec_per_proc repetition_max_penalty repetition_n_grams soft_punish_cache
"""
# These act only with a switch, which is read.
DEPENDENT = """
    bnb_4bit_* liger_kernel_config lora_* torch_compile_* transformers_continuous_batching_config
    use_bnb_nested_quant use_dora use_rslora
"""
INERT = tuple(" ".join((DATA, LOSS, UPDATE, PROCESSES, RECORDS, OPEN_R1, DEPENDENT)).split())
