"""slime's flags, Megatron's among them, that cannot change a logprob. By argparse's names."""

CLUSTER = """
    actor_num_* check_weight_update_equal colocate critic_* distributed_* http_proxy no_offload_*
    num_gpus_per_node offload* release_train rollout_num_gpus router_* sglang_router_*
    train_memory_margin_bytes update_weight_* use_distributed_post use_fault_tolerance
    use_slime_router
"""
DATA = """
    *_key apply_chat_template* balance_* buffer_* data_source_path dynamic_sampling_*
    fetch_trajectory_retry_times loss_mask_type min_batch_collection_ratio multimodal_keys
    n_samples_* num_epoch num_rollout over_sampling_* prompt_data rollout_all_samples_*
    rollout_batch_size rollout_buffer_url rollout_cleanup_timeout rollout_data_* rollout_health_*
    rollout_io_* rollout_queue_* rollout_sample_* rollout_seed rollout_session_id rollout_shuffle
    rollout_skip_special_tokens rollout_stop* rollout_storage_* rollout_task_type seed
    start_rollout_id tokenizer_* trust_remote_code
"""
LOSS = """
    *kl_coef advantage_estimator calculate_per_token_loss custom_advantage_* custom_convert_*
    custom_loss_* custom_pg_* custom_reward_* custom_rm_path custom_tis_*
    disable_compute_advantages_* disable_grpo_* disable_rewards_* enable_mtp_training entropy_coef
    eps_clip* gamma get_mismatch_metrics group_rm kl_loss_* lambd loss_type normalize_advantages
    num_critic_only_steps opd_* opsm_delta pg_loss_type ref_ckpt_step ref_update_interval rm_*
    score_centering_* tis_* use_kl_loss use_opd use_opsm use_rollout_entropy use_routing_replay
    use_score_centering use_tis use_unbiased_kl value_clip
"""
UPDATE = """
    *gradient_accumulation_fusion *weight_decay* accumulate_allreduce_grads_in_fp32 adam_* clip_grad
    empty_unused_memory_level exp_avg_* freeze_* global_batch_size grad_reduce_*
    gradient_checkpointing init_method_std lr lr_* main_*_dtype manual_gc* min_lr muon_*
    no_check_for_nan_* num_steps_per_rollout only_train_* optimizer* overlap_*
    reset_optimizer_states routing_replay_prefetch_* use_distributed_optimizer
    use_precision_aware_optimizer use_stateless_adam
"""
RECORDS = """
    *_log_function_path *eval_* *tensorboard* *wandb* async_s* auto_detect_ckpt_format ci_* ckpt_*
    dist_ckpt_* dump_details finetune log_correct_samples log_interval log_multi_turn log_passrate
    log_reward_category log_throughput megatron_to_hf_mode memory_* model_name no_load_* no_save_*
    override_opt_param_scheduler profile* record_memory_history save save_* tb_*
    use_pytorch_profiler
"""
INERT = tuple(" ".join((CLUSTER, DATA, LOSS, UPDATE, RECORDS)).split())
