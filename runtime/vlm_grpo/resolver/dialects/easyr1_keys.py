"""EasyR1's keys: their defaults, and the settings that they translate to."""

from typing import Any, Literal

from vlm_grpo.resolver.dialects.keys import KeyTable, OtherKeys, under

# key: (our setting, EasyR1's default)
DIRECT: dict[str, tuple[str, Any]] = {
    "data.prompt_key": ("prompt_key", "prompt"),
    "data.answer_key": ("answer_key", "answer"),
    "data.image_key": ("image_key", "images"),
    "data.video_key": ("video_key", "videos"),
    "data.video_fps": ("video_fps", 2.0),
    "data.max_prompt_length": ("max_prompt_length", 512),
    "data.max_response_length": ("max_completion_length", 512),
    "data.rollout_batch_size": ("prompts_per_step", 512),
    "data.mini_rollout_batch_size": ("prompts_per_round", None),
    "data.override_chat_template": ("chat_template", None),
    "data.shuffle": ("shuffle", True),
    "data.seed": ("data_seed", 1),
    "data.min_pixels": ("min_pixels", 262144),
    "data.max_pixels": ("max_pixels", 4194304),
    "data.filter_overlong_prompts": ("skip_overlong_prompts", True),
    "algorithm.gamma": ("gamma", 1.0),
    "algorithm.adv_estimator": ("adv_estimator", "grpo"),
    "algorithm.use_kl_loss": ("use_kl_loss", False),
    "algorithm.kl_penalty": ("kl_penalty", "kl"),
    "algorithm.kl_coef": ("beta", 1e-3),
    "algorithm.kl_type": ("kl_type", "fixed"),
    "algorithm.kl_horizon": ("kl_horizon", 10000.0),
    "algorithm.kl_target": ("kl_target", 0.1),
    "algorithm.online_filtering": ("online_filtering", False),
    "algorithm.filter_key": ("filter_key", "overall"),
    "algorithm.filter_low": ("filter_low", 0.01),
    "algorithm.filter_high": ("filter_high", 0.99),
    "worker.actor.global_batch_size": ("prompts_per_update", 256),
    "worker.actor.ulysses_size": ("sequence_parallel_size", 1),
    "worker.actor.max_grad_norm": ("max_grad_norm", 1.0),
    "worker.actor.clip_ratio_low": ("epsilon", 0.2),
    "worker.actor.clip_ratio_high": ("epsilon_high", 0.3),
    "worker.actor.clip_ratio_dual": ("clip_ratio_dual", 3.0),
    "worker.actor.loss_avg_mode": ("loss_avg_mode", "token"),
    "worker.actor.loss_type": ("loss_type", "default"),
    "worker.actor.ppo_epochs": ("ppo_epochs", 1),
    "worker.actor.tau_positive": ("tau_positive", 1.0),
    "worker.actor.tau_negative": ("tau_negative", 1.05),
    "worker.actor.model.model_path": ("model_name_or_path", None),
    "worker.actor.model.tokenizer_path": ("processor_name_or_path", None),
    "worker.actor.model.override_config": ("model_init_kwargs", {}),
    "worker.actor.model.enable_gradient_checkpointing": ("gradient_checkpointing", True),
    # EasyR1's default is true. Here, a model's code runs only if the user allows it.
    "worker.actor.model.trust_remote_code": ("trust_remote_code", False),
    "worker.actor.model.freeze_vision_tower": ("freeze_vision_modules", False),
    "worker.actor.optim.lr": ("learning_rate", 1e-6),
    "worker.actor.optim.weight_decay": ("weight_decay", 0.01),
    "worker.actor.optim.strategy": ("optim", "adamw"),
    "worker.actor.strategy": ("engine", "fsdp"),
    "worker.actor.fsdp.enable_full_shard": ("fsdp_full_shard", True),
    "worker.actor.fsdp.enable_cpu_offload": ("fsdp_cpu_offload", False),
    "worker.actor.offload.offload_optimizer": ("offload_optimizer", False),
    "worker.ref.fsdp.enable_cpu_offload": ("fsdp_reference_offload", False),
    "worker.rollout.n": ("num_generations", 1),
    "worker.rollout.temperature": ("temperature", 1.0),
    "worker.rollout.top_p": ("top_p", 1.0),
    "worker.rollout.top_k": ("top_k", -1),
    "worker.rollout.seed": ("seed", 1),
    "worker.rollout.limit_images": ("vllm_limit_images", 0),
    "worker.rollout.dtype": ("vllm_dtype", "bf16"),
    "worker.rollout.gpu_memory_utilization": ("vllm_gpu_memory_utilization", 0.6),
    "worker.rollout.enforce_eager": ("vllm_enforce_eager", False),
    "worker.rollout.tensor_parallel_size": ("vllm_tensor_parallel_size", 2),
    "worker.rollout.max_model_len": ("vllm_max_model_len", None),
    "worker.rollout.max_num_batched_tokens": ("vllm_max_num_batched_tokens", 8192),
    "worker.reward.reward_function_kwargs": ("reward_function_kwargs", {}),
    "worker.reward.skip_special_tokens": ("skip_special_tokens", True),
    "trainer.total_epochs": ("num_train_epochs", 15),
    "trainer.max_steps": ("max_steps", None),
    "trainer.project_name": ("project_name", "easy_r1"),
    "trainer.experiment_name": ("run_name", "demo"),
    "trainer.logger": ("report_to", ["console", "wandb"]),
    "trainer.nnodes": ("nnodes", 1),
    "trainer.n_gpus_per_node": ("nproc_per_node", 8),
    "trainer.max_try_make_batch": ("max_try_make_batch", 20),
    "trainer.val_before_train": ("eval_on_start", True),
    "trainer.val_only": ("val_only", False),
    "trainer.val_generations_to_log": ("val_generations_to_log", 0),
    "trainer.save_model_only": ("save_only_model", False),
}

# key: (the settings that the key affects, its type, EasyR1's default). easyr1.py computes those settings.
DERIVED: dict[str, tuple[str, Any, Any]] = {
    "data.train_files": ("data_file_paths", str | None, ""),
    "data.val_files": ("val_file_paths", str | None, ""),
    "data.image_dir": ("image_folders val_image_folders", str | None, None),
    "data.format_prompt": ("format_prompt", str | None, None),
    "algorithm.disable_kl": ("beta", bool, False),
    "worker.actor.micro_batch_size_per_device_for_update": ("pack_max_length per_device_train_batch_size", int, 4),
    "worker.actor.dynamic_batching": ("pack_max_length per_device_train_batch_size", bool, True),
    "worker.actor.model.lora.rank": ("use_peft lora_r", int, 0),
    "worker.actor.model.lora.alpha": ("lora_alpha", int, 64),
    "worker.actor.model.lora.target_modules": ("lora_target_modules", str, "all-linear"),
    "worker.actor.model.lora.exclude_modules": ("lora_exclude_modules", str | None, None),
    "worker.actor.optim.betas": ("adam_beta1 adam_beta2", tuple[float, float], (0.9, 0.999)),
    "worker.actor.optim.lr_warmup_ratio": ("warmup_ratio", float, 0.0),
    "worker.actor.optim.lr_warmup_steps": ("warmup_steps", int | None, None),
    "worker.actor.optim.min_lr_ratio": ("lr_scheduler_kwargs", float | None, None),
    "worker.actor.optim.lr_scheduler_type": ("lr_scheduler_type", str, "constant"),
    "worker.actor.fsdp.torch_dtype": ("bf16", str | None, None),
    "worker.actor.fsdp.mp_param_dtype": ("bf16", str, "bf16"),
    "worker.actor.fsdp.mp_reduce_dtype": ("fsdp_reduce_dtype", str, "fp32"),
    "worker.actor.fsdp.fsdp_size": ("fsdp_size", int, -1),
    "worker.rollout.name": ("use_vllm", Literal["vllm"], "vllm"),
    "worker.rollout.ignore_eos": ("min_completion_length", bool, False),
    "worker.rollout.val_override_config": (
        "val_num_generations val_temperature val_top_p val_top_k",
        dict[str, float],
        {},
    ),
    "worker.reward.reward_function": ("reward_funcs", str | None, None),
    "worker.reward.reward_type": ("reward_type", Literal["batch", "sequential", "function"] | None, None),
    "trainer.val_freq": ("eval_steps", int, -1),
    "trainer.save_freq": ("save_steps save_strategy", int, -1),
    "trainer.save_limit": ("save_total_limit", int, -1),
    "trainer.save_checkpoint_path": ("output_dir", str | None, None),
    "trainer.load_checkpoint_path": ("resume_from_checkpoint", str | None, None),
    "trainer.find_last_checkpoint": ("resume_from_checkpoint", bool, True),
}
# key in EasyR1 0.3.0: its name in later releases
RENAMED = {
    "trainer.total_episodes": "trainer.total_epochs",
    "worker.reward.score_function": "worker.reward.reward_function",
    "worker.reward.score_function_kwargs": "worker.reward.reward_function_kwargs",
    "worker.reward.score_function_name": "worker.reward.reward_function_name",
    **{
        f"worker.{role}.ulysses_sequence_parallel_size": f"worker.{role}.ulysses_size"
        for role in ("actor", "critic", "ref")
    },
}
MAPPINGS = (
    "worker.actor.model.override_config",
    "worker.reward.reward_function_kwargs",
    "worker.rollout.val_override_config",
)

_SHARDING = (
    "strategy fsdp.enable_full_shard fsdp.enable_cpu_offload fsdp.enable_rank0_init fsdp.use_orig_params "
    "fsdp.fsdp_size fsdp.mp_reduce_dtype fsdp.mp_buffer_dtype offload.offload_params offload.offload_optimizer"
)
_FSDP1 = "enable_rank0_init use_orig_params mp_buffer_dtype"
_LIKE_THE_ACTOR = (
    "model.",
    "optim.",
    "fsdp.",
    "global_",
    "micro_",
    "max_grad",
    "loss_avg",
    "ppo_",
    "dynamic",
    "ulysses",
)
_ACTOR = [key.removeprefix("worker.actor.") for key in (*DIRECT, *DERIVED) if key.startswith("worker.actor.")]
_CRITIC = " ".join(name for name in _ACTOR if name.startswith(_LIKE_THE_ACTOR) and name not in _SHARDING.split())

# reason: keys
WITHOUT_EFFECT: dict[str, list[str]] = {
    "weights leave the device only with fsdp.enable_cpu_offload": [
        "worker.actor.offload.offload_params",
        *under("worker.ref.offload", "offload_params offload_optimizer"),
    ],
    "the reference model is sharded in the same way as the actor": [
        "worker.ref.strategy",
        *under("worker.ref.fsdp", f"{_FSDP1} enable_full_shard fsdp_size mp_reduce_dtype"),
        *under("worker.ref.fsdp", "torch_dtype mp_param_dtype"),
    ],
    "no critic is trained": [
        *under("worker.critic", f"{_CRITIC} {_SHARDING} padding_free cliprange_value"),
        "worker.critic.micro_batch_size_per_device_for_experience",
        *under("worker.critic", "optim.warmup_style optim.training_steps global_batch_size_per_device"),
        "algorithm.lam",
        "trainer.critic_warmup",
    ],
    "EasyR1 also ignores them, and optim.lr_scheduler_type sets the schedule": ["worker.actor.optim.warmup_style"],
    "EasyR1 overwrites them with the values of other keys": [
        *under("worker.actor", "optim.training_steps global_batch_size_per_device"),
        *under("worker.actor", "disable_kl use_kl_loss kl_penalty kl_coef"),
        *under("worker.ref", "micro_batch_size_per_device_for_experience padding_free dynamic_batching"),
        *under("worker.ref", "ulysses_size use_torch_compile"),
        *under("worker.rollout", "prompt_length response_length trust_remote_code"),
        "worker.reward.reward_function_name",
    ],
    "the trainer makes these choices automatically": [
        *under("worker.actor", "padding_free use_torch_compile micro_batch_size_per_device_for_experience"),
        *under("data", "val_batch_size filter_overlong_prompts_workers"),
        *under("worker.actor.fsdp", _FSDP1),
        *under("worker.rollout", "enable_chunked_prefill disable_log_stats disable_tqdm"),
        "worker.reward.num_cpus",
        "worker.hybrid_engine",
        "trainer.ray_timeline",
    ],
}

EASYR1 = KeyTable(
    project="EasyR1",
    sections=("data", "algorithm", "worker", "trainer"),
    direct=DIRECT,
    derived=DERIVED,
    others=OtherKeys(WITHOUT_EFFECT),
    renamed=RENAMED,
    mappings=MAPPINGS,
    self_contained=frozenset(
        under("data", "train_files val_files format_prompt")
        + under("worker", "reward.reward_function reward.reward_type rollout.name")
        + under("worker.actor", "optim.betas fsdp.fsdp_size fsdp.mp_reduce_dtype")
        + under("trainer", "val_freq save_freq save_limit save_checkpoint_path load_checkpoint_path")
    ),
)
