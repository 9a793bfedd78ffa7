"""The fields of XTuner's configs that translate to no setting. They are listed by name, whatever their class."""

from vlm_grpo.resolver.dialects.keys import OtherKeys, Unsupported

_NO_AUXILIARY_LOSS = Unsupported("no auxiliary loss is added for the routers", fix="Set it to None.")
_NO_STOP = Unsupported("a reply ends only at an end token or at the length limit", ([], None))
_NO_PENALTY = Unsupported("the sampler has only repetition_penalty", (0,))
_NO_FLOAT8 = Unsupported("weights and products are bf16 or fp32")

_UNSUPPORTED = {
    "tp_size": Unsupported(
        "all layers are sharded with FSDP2, so the run needs more memory", (1,), level="warning"
    ),
    "sync_weights_interval": Unsupported("the weights are synced after every step", (1,), level="warning"),
    "max_token_staleness": Unsupported(
        "no token is masked for its age", (None,), "Use max_staleness, which limits every token's age.", "warning"
    ),
    "rollout_resources": Unsupported(
        "vLLM runs on the training devices, unless you start your own servers",
        fix="To sample on other devices, pass --vllm_server_urls.",
        level="warning",
    ),
    "mtp_config": Unsupported("no multi-token prediction head is trained", level="warning"),
    "eval_sample_ratio": Unsupported(
        "the limit is a number of rows", (0, 1), "Set eval_sample_num instead.", "warning"
    ),
    "balancing_loss_cfg": _NO_AUXILIARY_LOSS,
    "z_loss_cfg": _NO_AUXILIARY_LOSS,
    "freeze_routers": Unsupported("the routers are trained with the language model"),
    "float8_cfg": _NO_FLOAT8,
    "enable_float8": _NO_FLOAT8,
    "skip_grad_norm_threshold": Unsupported("only an update whose gradient is not finite is skipped"),
    "loss_type": Unsupported("XTuner's own loss is the only one translated", ("vanilla",), "See --loss_type."),
    "loss_reduction": Unsupported("XTuner's RL loss is a mean over tokens", ("token",), "See --loss_avg_mode."),
    "score": Unsupported("a right reply scores 1", (1,)),
    "format_score": Unsupported("a wrong reply scores -1, whatever its format", (0,)),
    "sft_dataloader_cfg": Unsupported("supervised steps are a separate stage", fix="Use `vlm-grpo cold-start`."),
    "should_continue_fn": Unsupported("XTuner's callbacks are not called", fix="See --max_try_make_batch."),
    "merge_fn": Unsupported("each row has one judger", fix="Use --reward_funcs with --reward_weights."),
    "data_judger_mapping": Unsupported("rows keep their data_source", fix="Use --reward_by_source."),
    "tools_schema": Unsupported("tools are described in the rows or by an environment", fix="See --env."),
    "checkpoint_path": Unsupported(
        "XTuner's checkpoints cannot be resumed", fix="Put one of the run's hf-step folders in load_from."
    ),
    "add_generation_prompt": Unsupported(
        "a prompt always ends with the assistant's header", (True,), level="note"
    ),
    "requires_grad": Unsupported("the model is always trained", (True,)),
    "n": Unsupported("prompt_repeat_k sets the size of a group", (1,)),
    "stops": _NO_STOP,
    "stop_token_ids": _NO_STOP,
    "presence_penalty": _NO_PENALTY,
    "frequency_penalty": _NO_PENALTY,
}

_WITHOUT_EFFECT = {
    "XTuner's RL trainer also ignores them, and keeps the learning rate constant": "lr_cfg",
    "they are only names": "name task_name judger_name env model_name weight",
    "the model, its tokenizer and its chat template come from the files of load_from": (
        "hf_checkpoint tokenizer_path processor_path model_path tokenizer eos_token chat_template vocab_size "
        "add_vision_id add_eos_token add_bos_token enable_3d_rope"
    ),
    "validation reports the accuracy and every part of the reward": "compute_metric_func",
    "API keys are read from the environment": "*api_key",
    "further arguments of vLLM go in --vllm_engine_kwargs": (
        "extra_rollout_config rollout_max_batch_size_per_instance expert_parallel_size data_parallel_size "
        "enable_chunked_prefill chunked_prefill_size max_prefill_token_num enable_prefix_caching"
    ),
    "a checkpoint is always saved and loaded whole": (
        "load_optimizer_* load_dataset load_scheduler offload_optimizer_first_step skip_checkpoint_validation "
        "checkpoint_no_save_replay_buffer"
    ),
    "logs and timings are written to the run folder": "log_dir worker_log_dir trace_config profile_* debug",
    "the trainer makes these choices automatically": (
        "replay_buffer_config tail_batch_trigger_size num_cpus_per_worker cpu_memory_per_worker cpu_resources "
        "num_accelerators_per_worker pg_pack_strategy device gpus_per_node seed random_seed sampling_seed "
        "skip_load_weights dist_port_base weight_transport_type weight_update_* update_weight_bucket_size_in_gb "
        "checkpoint_engine_* rollout_timeout rollout_cross_node_comm session_server_timeout health_check_* "
        "max_retry_per_* launch_server_method allow_over_concurrency_ratio request_timeout enable_batch_judge "
        "return_routed_experts return_logprob return_token_ids top_logprobs stream *_routed_experts_in_worker "
        "offload_rollout_routed_experts foreach torch_compile compile_cfg dispatcher param_dtype reduce_dtype "
        "vision_recompute_ratio ref_model_fsdp_cfg ignore_idx mode class_name cache_dir cache_tag collator "
        "num_workers pack_level pack_max_length ignore_multimodal_info"
    ),
}

OTHER_FIELDS = OtherKeys({reason: names.split() for reason, names in _WITHOUT_EFFECT.items()}, _UNSUPPORTED)
