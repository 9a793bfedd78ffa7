"""SkyRL's keys: their defaults, and the settings that they translate to."""

from typing import Any, Literal

from pydantic import PositiveInt

from vlm_grpo.resolver.dialects.keys import KeyTable, OtherKeys, Unsupported, under

ALGORITHM, POLICY, ENGINE = "trainer.algorithm", "trainer.policy", "generator.inference_engine"
OPTIMIZER, LORA, FSDP = f"{POLICY}.optimizer_config", f"{POLICY}.model.lora", f"{POLICY}.fsdp_config"
SAMPLING, VAL_SAMPLING = "generator.sampling_params", "generator.eval_sampling_params"
CORRECTION = f"{ALGORITHM}.off_policy_correction"

_DIRECT: dict[str, tuple[str, Any]] = {
    "data.train_data": ("data_file_paths", None),
    "data.val_data": ("val_file_paths", None),
    f"{POLICY}.model.path": ("model_name_or_path", None),
    f"{POLICY}.model_config_kwargs": ("model_init_kwargs", {}),
    f"{POLICY}.sequence_parallel_size": ("sequence_parallel_size", 1),
    f"{LORA}.alpha": ("lora_alpha", 16),
    f"{LORA}.target_modules": ("lora_target_modules", "all-linear"),
    f"{LORA}.exclude_modules": ("lora_exclude_modules", None),
    f"{OPTIMIZER}.lr": ("learning_rate", 1e-6),
    f"{OPTIMIZER}.weight_decay": ("weight_decay", 0.01),
    f"{OPTIMIZER}.max_grad_norm": ("max_grad_norm", 1.0),
    f"{OPTIMIZER}.offload_after_step": ("offload_optimizer", True),
    f"{OPTIMIZER}.scheduler": ("lr_scheduler_type", "constant_with_warmup"),
    f"{FSDP}.cpu_offload": ("fsdp_cpu_offload", False),
    f"{FSDP}.reshard_after_forward": ("fsdp_full_shard", True),
    f"{FSDP}.mixed_precision.reduce_dtype": ("fsdp_reduce_dtype", "fp32"),
    "trainer.ref.fsdp_config.cpu_offload": ("fsdp_reference_offload", False),
    "trainer.placement.policy_num_nodes": ("nnodes", 1),
    "trainer.placement.policy_num_gpus_per_node": ("nproc_per_node", 1),
    f"{ALGORITHM}.gamma": ("gamma", 1.0),
    f"{ALGORITHM}.eps_clip_low": ("epsilon", 0.2),
    f"{ALGORITHM}.eps_clip_high": ("epsilon_high", 0.2),
    f"{ALGORITHM}.kl_loss_coef": ("beta", 1e-3),
    f"{ALGORITHM}.kl_ctrl.type": ("kl_type", "fixed"),
    f"{ALGORITHM}.kl_ctrl.kl_target": ("kl_target", 0.1),
    f"{ALGORITHM}.kl_ctrl.horizon": ("kl_horizon", 10000),
    f"{ALGORITHM}.sapo.tau_pos": ("tau_positive", 1.0),
    f"{ALGORITHM}.sapo.tau_neg": ("tau_negative", 1.05),
    f"{ALGORITHM}.dynamic_sampling.max_sample_batches": ("max_try_make_batch", 30),
    # SkyRL's DAPO example adds these two keys.
    f"{ALGORITHM}.overlong_buffer_len": ("overlong_buffer_length", 0),
    f"{ALGORITHM}.overlong_buffer_penalty_factor": ("overlong_penalty_factor", 1.0),
    "trainer.gradient_checkpointing": ("gradient_checkpointing", True),
    "trainer.seed": ("seed", 42),
    "trainer.epochs": ("num_train_epochs", 1),
    "trainer.max_training_steps": ("max_steps", None),
    "trainer.update_epochs_per_batch": ("ppo_epochs", 1),
    "trainer.train_batch_size": ("prompts_per_step", 1024),
    "trainer.policy_mini_batch_size": ("prompts_per_update", 256),
    "trainer.micro_train_batch_size_per_gpu": ("per_device_train_batch_size", 1),
    "trainer.eval_before_train": ("eval_on_start", True),
    "trainer.max_prompt_length": ("max_prompt_length", 512),
    "trainer.hf_save_interval": ("hf_interval", -1),
    "trainer.project_name": ("project_name", "skyrl"),
    "trainer.run_name": ("run_name", "test_run"),
    "trainer.logger": ("report_to", "wandb"),
    "trainer.logprobs_chunk_size": ("logprob_chunk_size", None),
    "generator.n_samples_per_prompt": ("num_generations", 5),
    "generator.eval_n_samples_per_prompt": ("val_num_generations", 1),
    "generator.max_turns": ("max_turns", 1),
    "generator.chat_template_kwargs": ("chat_template_kwargs", {}),
    "generator.apply_overlong_filtering": ("mask_truncated_completions", False),
    f"{SAMPLING}.max_generate_length": ("max_completion_length", 1024),
    f"{SAMPLING}.temperature": ("temperature", 1.0),
    f"{SAMPLING}.top_p": ("top_p", 1.0),
    f"{SAMPLING}.top_k": ("top_k", -1),
    f"{SAMPLING}.min_p": ("min_p", None),
    f"{SAMPLING}.repetition_penalty": ("repetition_penalty", 1.0),
    f"{VAL_SAMPLING}.temperature": ("val_temperature", 0.0),
    f"{VAL_SAMPLING}.top_p": ("val_top_p", 1.0),
    f"{VAL_SAMPLING}.top_k": ("val_top_k", -1),
    f"{ENGINE}.model_dtype": ("vllm_dtype", "bfloat16"),
    f"{ENGINE}.tensor_parallel_size": ("vllm_tensor_parallel_size", 1),
    f"{ENGINE}.enable_prefix_caching": ("vllm_enable_prefix_caching", True),
    f"{ENGINE}.enable_return_routed_experts": ("routing_replay", False),
    f"{ENGINE}.max_num_batched_tokens": ("vllm_max_num_batched_tokens", 8192),
    f"{ENGINE}.enforce_eager": ("vllm_enforce_eager", False),
    f"{ENGINE}.gpu_memory_utilization": ("vllm_gpu_memory_utilization", 0.8),
    f"{ENGINE}.external_server_urls": ("vllm_server_urls", None),
}

# Each of these keys depends on no other key. skyrl.py computes the settings.
_SELF_CONTAINED: dict[str, tuple[str, Any, Any]] = {
    f"{LORA}.rank": ("use_peft lora_r", int, 0),
    f"{OPTIMIZER}.adam_betas": ("adam_beta1 adam_beta2", tuple[float, float], (0.9, 0.999)),
    f"{FSDP}.fsdp_size": ("fsdp_size", int, -1),
    f"{ALGORITHM}.kl_estimator_type": ("kl_penalty", Literal["k1", "k2", "k3", "abs"], "k3"),
    f"{ALGORITHM}.loss_reduction": ("loss_avg_mode", str, "token_mean"),
    f"{ALGORITHM}.dynamic_sampling.type": ("online_filtering", Literal["filter"] | None, None),
    "trainer.bf16": ("bf16", bool, True),
    "trainer.ckpt_path": ("output_dir", str | None, None),
    "trainer.ckpt_interval": ("save_steps save_strategy", int, 10),
    "trainer.max_ckpts_to_keep": ("save_total_limit", int, -1),
    "trainer.eval_interval": ("eval_steps", int, 5),
    "trainer.max_tokens_per_microbatch": ("pack_max_length", int, -1),
    "trainer.num_logger_eval_samples": ("val_generations_to_log", int, -1),
}
_LOSS = "loss_type clip_ratio_dual"
_DEPENDENT: dict[str, tuple[str, Any, Any]] = {
    f"{OPTIMIZER}.num_warmup_steps": ("warmup_steps", int, 0),
    f"{ALGORITHM}.advantage_estimator": ("adv_estimator", str, "grpo"),
    f"{ALGORITHM}.grpo_norm_by_std": ("adv_estimator", bool, True),
    f"{ALGORITHM}.policy_loss_type": (_LOSS, str, "regular"),
    f"{ALGORITHM}.clip_ratio_c": ("clip_ratio_dual", float, 3.0),
    f"{ALGORITHM}.cispo.cispo_eps_clip_low": ("epsilon", float, 1.0),
    f"{ALGORITHM}.cispo.cispo_eps_clip_high": ("epsilon_high", float, 4.0),
    f"{ALGORITHM}.use_kl_loss": ("beta", bool, True),
    f"{ALGORITHM}.use_kl_in_reward": ("use_kl_loss", bool, False),
    f"{ALGORITHM}.use_entropy_loss": ("entropy_coef", bool, False),
    f"{ALGORITHM}.entropy_loss_coef": ("entropy_coef", float, 0.01),
    f"{ALGORITHM}.temperature": ("temperature", float | None, None),
    f"{ALGORITHM}.use_tis": ("rollout_is_threshold", bool, False),
    f"{ALGORITHM}.tis_imp_ratio_cap": ("rollout_is_threshold", float, -1.0),
    f"{CORRECTION}.tis_ratio_type": ("rollout_is_level", Literal["token", "sequence"] | None, None),
    f"{CORRECTION}.token_tis_ratio_clip_high": ("rollout_is_threshold", float, 2.0),
    f"{CORRECTION}.sequence_tis_ratio_clip_high": ("rollout_is_threshold", float, 5.0),
    "environment.env_class": ("env", str | None, None),
    "trainer.resume_mode": ("resume_from_checkpoint", Literal["latest", "none", "from_path"] | None, "latest"),
    "trainer.resume_path": ("resume_from_checkpoint", str | None, None),
    "generator.max_input_length": ("max_episode_length", PositiveInt | None, None),
    "generator.chat_template.source": ("chat_template", Literal["name", "file"], "name"),
    "generator.chat_template.name_or_path": ("chat_template", str | None, None),
    f"{VAL_SAMPLING}.max_generate_length": ("max_completion_length", int | None, None),
    f"{ENGINE}.engine_init_kwargs": ("vllm_engine_kwargs", dict[str, Any], {}),
}

_NO_STOP = Unsupported("a reply ends only at an end token or at the length limit", (None, []))
_NO_MASK = Unsupported(
    "masks need importance weights here",
    fix="See --rollout_is_mode mask, --rollout_is_mask_threshold and --rollout_is_veto_threshold.",
)
_UNSUPPORTED = {
    "trainer.strategy": Unsupported("models are sharded with FSDP2", ("fsdp", "fsdp2"), "Use fsdp."),
    f"{ENGINE}.backend": Unsupported("vLLM is the only inference engine", ("vllm",), "Use vllm."),
    "trainer.fully_async.enabled": Unsupported(
        "sampling and training take turns", fix="To overlap them, pass --max_staleness.", level="warning"
    ),
    "trainer.placement.colocate_all": Unsupported(
        "vLLM runs on the training devices, unless you start your own servers",
        (True,),
        "To sample on other devices, pass --vllm_server_urls.",
        "warning",
    ),
    f"{ENGINE}.external_proxy_url": Unsupported("a router must know the servers", fix="See --vllm_router_url."),
    f"{FSDP}.mixed_precision.param_dtype": Unsupported("bf16 sets the precision", ("bf16",), "See --bf16."),
    f"{LORA}.init_method": Unsupported("adapters start with peft's default weights", ("kaiming", True)),
    f"{POLICY}.model.fake_int4_qat.enabled": Unsupported("there is no quantization-aware training"),
    f"{POLICY}.inference_only_init": Unsupported("the learner is always built", fix="Use `vlm-grpo eval`."),
    "trainer.ref.model.path": Unsupported("the reference model is the model that training starts from"),
    "trainer.update_ref_every_epoch": Unsupported(
        "the reference model is updated by steps",
        fix="Use --sync_ref_model --ref_model_mixup_alpha 1, with an epoch's steps in --ref_model_sync_steps.",
    ),
    "trainer.mtp.enabled": Unsupported("no multi-token prediction head is trained", level="warning"),
    "trainer.fully_async.simulate_training": Unsupported("steps are not simulated", fix="See --debug_rollout."),
    f"{ALGORITHM}.advantage_batch_normalize": Unsupported("only gdpo and reinforce_plus_plus normalise a step"),
    f"{ALGORITHM}.zero_variance_filter": Unsupported(
        "groups with equal rewards stay in the loss's denominator", fix="To replace them, use --online_filtering."
    ),
    f"{ALGORITHM}.cispo.cispo_anchor": Unsupported("the ratio is taken to the learner's old weights", ("old",)),
    **dict.fromkeys(
        under(CORRECTION, "sequence_mask_metric outlier_token_is_threshold_low outlier_token_is_threshold_high")
        + under(CORRECTION, "token_mask_is_threshold_low token_mask_is_threshold_high"),
        _NO_MASK,
    ),
    "generator.zero_reward_on_non_stop": Unsupported(
        "a truncated reply is scored like any other",
        fix="See --overlong_buffer_length and --mask_truncated_completions.",
    ),
    "generator.use_conversation_multi_turn": Unsupported("each observation is a turn of its own", (True,)),
    "generator.step_wise_trajectories": Unsupported("an episode is trained as one sequence"),
    **dict.fromkeys((f"{SAMPLING}.stop", f"{VAL_SAMPLING}.stop"), _NO_STOP),
    **{
        f"{section}.additional_kwargs": Unsupported("only the sampling settings reach the sampler", (None, {}))
        for section in (SAMPLING, VAL_SAMPLING)
    },
    f"{VAL_SAMPLING}.min_p": Unsupported("validation does not use it", (None, 0), level="warning"),
    f"{VAL_SAMPLING}.repetition_penalty": Unsupported("validation does not use it", (1,), level="warning"),
}

_WITHOUT_EFFECT = {
    "no critic is trained": [
        "trainer.critic.*",
        "trainer.critic_mini_batch_size",
        *under("trainer.placement", "critic_num_nodes critic_num_gpus_per_node"),
        *under(ALGORITHM, "value_head_prefix lambd value_clip"),
    ],
    "the reference model is loaded and sharded in the same way as the policy": [
        *under("trainer.placement", "colocate_policy_ref ref_num_nodes ref_num_gpus_per_node"),
        *under("trainer.ref", "model.lora.* model.fake_int4_qat.* sequence_parallel_size model_config_kwargs"),
        *under("trainer.ref.fsdp_config", "reshard_after_forward fsdp_size mixed_precision.* wrap_policy"),
    ],
    "they belong to a feature that is off or not supported": [
        *under("trainer", "policy.megatron_config.* ref.megatron_config.* mtp.* fully_async.*"),
        *under("trainer", "sequence_parallel_backend policy.model.fake_int4_qat.*"),
        *under(ALGORITHM, "clip_cov.* kl_cov.* dppo.* max_seq_len zero_variance_filter_tol"),
        f"{ALGORITHM}.dynamic_sampling.min_replace_ratio",
        *under(CORRECTION, "geo_mask_high geo_mask_low product_mask_high product_mask_low"),
        *under("generator", "merge_stepwise_output append_eos_token_after_stop_str_in_multi_turn"),
    ],
    "dropout is off, so that the sampler and the learner use the same policy": [f"{LORA}.dropout"],
    "an environment gets its settings from --env_config": ["environment.skyrl_gym.*"],
    "logs, rollouts, validation replies and exports are written to the run folder": under(
        "trainer",
        "log_path export_path dump_data_batch dump_eval_results print_example_interval log_example_interval "
        "num_logger_train_samples tags enable_ray_gpu_monitor policy.record_memory policy.torch_profiler_config.*",
    ),
    "each rank runs one vLLM instance, or its share of one": under(
        ENGINE,
        "num_engines run_engines_locally pipeline_parallel_size expert_parallel_size data_parallel_size "
        "distributed_executor_backend served_model_name enable_pd num_prefill router_init_kwargs",
    ),
    "further arguments of vLLM go in engine_init_kwargs": under(
        ENGINE, "max_num_seqs enable_chunked_prefill speculative_config language_model_only"
    ),
    "the trainer makes these choices automatically": [
        "data.dataloader.*",
        *under(LORA, "lora_sync_path max_loras max_cpu_loras"),
        *under(FSDP, "wrap_policy mixed_precision.buffer_dtype"),
        *under(
            "trainer",
            "use_expandable_segments gradient_checkpointing_use_reentrant micro_forward_batch_size_per_gpu "
            "recompute_old_logprobs_per_minibatch remove_microbatch_padding eval_batch_size flash_attn "
            "disable_fast_tokenizer vocab_entropy_chunk_size vocab_entropy_chunk_memory_mb fused_lm_head_logprob "
            "fused_lm_head_logprob_backend policy.use_torch_compile policy.language_model_only "
            "ref.language_model_only",
        ),
        *under("generator", "batched use_cache_salt vision_language_generator"),
        *under("generator", "sampling_params.logprobs eval_sampling_params.logprobs"),
        *under(
            ENGINE,
            "weight_sync_backend weight_transfer_threshold_cuda_ipc_GB delta_weight_sync.* async_engine "
            "vllm_v1_disable_multiproc fully_sharded_loras enable_ray_prometheus_stats "
            "offload_kv_for_weight_sync use_expandable_segments",
        ),
    ],
}

SKYRL = KeyTable(
    project="SkyRL",
    sections=("data", "trainer", "generator", "environment"),
    direct=_DIRECT,
    derived=_SELF_CONTAINED | _DEPENDENT,
    others=OtherKeys(_WITHOUT_EFFECT, _UNSUPPORTED),
    renamed={"trainer.use_sample_packing": "trainer.remove_microbatch_padding"},
    mappings=(
        *under("trainer", "policy.model_config_kwargs ref.model_config_kwargs"),
        *under("trainer", "policy.fsdp_config.wrap_policy ref.fsdp_config.wrap_policy"),
        *under(ENGINE, "engine_init_kwargs speculative_config router_init_kwargs"),
        *under("generator", "chat_template_kwargs sampling_params.additional_kwargs"),
        f"{VAL_SAMPLING}.additional_kwargs",
    ),
    self_contained=frozenset(_SELF_CONTAINED),
)
