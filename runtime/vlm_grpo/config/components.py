"""The small, resolved config of each component. Layers below `training/` get these, never `Settings`.

Each field is named after the setting that it comes from, so that a message can name the flag.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from vlm_grpo.config.batch import plan_batch
from vlm_grpo.config.fields import FileOptions
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler

Frame = Literal["pixels", "resized", "norm1000", "unit"]
Strategy = Literal["steps", "epoch", "no"]

_LAG_THRESHOLD = [2.0, 0.0]  # stale tokens always get importance weights. These bounds are verl's advice


def _staleness(settings: Settings) -> int:
    """0 unless the run samples on servers and trains. `use_vllm` may have fallen back to the built-in sampler."""
    only_one = settings.debug_train or settings.debug_rollout or settings.val_only
    return settings.max_staleness if wanted_sampler(settings) == "vllm_server" and not only_one else 0


# Fields that are computed. Every other field is copied from the setting or `Settings` property of the same name.
_COMPUTED: dict[str, Callable[[Settings], Any]] = {
    "prompts_per_step": lambda s: s.prompts_per_step or plan_batch(s).prompts_per_step,
    "micro_batch_size": lambda s: s.per_device_train_batch_size or s.num_generations,
    "epsilon_high": lambda s: s.epsilon if s.epsilon_high is None else s.epsilon_high,
    "sampler": wanted_sampler,
    "max_staleness": _staleness,
    "rollout_is_threshold": lambda s: s.rollout_is_threshold or (_LAG_THRESHOLD if _staleness(s) else []),
    # These weights reject no token, so the loss can compute them itself, and no earlier pass is needed.
    "weighs_in_loss": lambda s: (
        _staleness(s) > 0 and s.rollout_is_mode == "truncate" and not s.rollout_is_veto_threshold
    ),
    "sampler_is_required": lambda s: s.rollout is not None,
    "memory_share_is_default": lambda s: not s.changed("vllm_gpu_memory_utilization"),
}


@dataclass(frozen=True)
class Config:
    @classmethod
    def of(cls, settings: Settings) -> Self:
        def value(field: dataclasses.Field[Any]) -> Any:
            if isinstance(field.type, type) and issubclass(field.type, Config):
                return field.type.of(settings)
            return _COMPUTED[field.name](settings) if field.name in _COMPUTED else getattr(settings, field.name)

        return cls(**{field.name: value(field) for field in dataclasses.fields(cls)})


# Rows, rewards and environments


@dataclass(frozen=True)
class DataConfig(Config):
    data_file_paths: list[str]
    image_folders: list[str]
    val_file_paths: list[str]
    val_image_folders: list[str]
    data_options: dict[str, FileOptions]
    reward_method: list[str]
    reward_by_source: dict[str, str]
    task_type: str | None
    question_template: str | None
    format_prompt: str | None
    prompt_key: str | None
    answer_key: str | None
    image_key: str | None
    video_key: str | None
    needs_labels: bool
    env: str | None
    env_of_all_rows: str | None
    env_classes: dict[str, str]
    order_seed: int


@dataclass(frozen=True)
class JudgeConfig(Config):
    judge_model: str
    judge_timeout: float
    judge_retries: int


@dataclass(frozen=True)
class RewardConfig(Config):
    reward_funcs: list[str]
    reward_weights: list[float]
    task_reward: list[str]
    filter_key: str
    rewards_apply_to_episodes: bool
    reward_function_kwargs: dict[str, Any]
    reward_type: Literal["batch", "sequential"] | None
    labels_as_text: bool | None
    is_reward_customized_from_vlm_module: bool
    box_frame: Frame | None
    reply_box_frame: Frame | None
    max_completion_length: int
    overlong_buffer_length: int
    overlong_penalty_factor: float
    reward_timeout: float
    reward_workers: int | None
    reward_plugin_timeout: float
    reward_plugin_workers: int
    judge: JudgeConfig

    @property
    def class_options(self) -> dict[str, Any]:
        """What a reward class of ms-swift gets as `args`."""
        return {"max_completion_length": self.max_completion_length, **self.reward_function_kwargs}


@dataclass(frozen=True)
class EnvironmentConfig(Config):
    env_classes: dict[str, str]
    env_config: dict[str, Any]
    env_timeout: float
    max_turns: int | None  # None: each environment's own default


# Models


@dataclass(frozen=True)
class DeviceConfig(Config):
    accelerator: str | None
    use_cpu: bool
    bf16: bool | None  # None: bfloat16 on an accelerator that has it
    attn_implementation: str | None
    share_prompt: bool
    optim: str
    use_peft: bool
    sampler: str


@dataclass(frozen=True)
class SourceConfig(Config):
    base_model: str | None
    model_revision: str | None
    trust_remote_code: bool
    model_init_kwargs: dict[str, Any]
    model_adapter: str | None
    processor_name_or_path: str | None
    processor_kwargs: dict[str, Any]
    max_anyres_num: int | None
    chat_template: str | None


@dataclass(frozen=True)
class EncoderConfig(Config):
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]
    skip_special_tokens: bool
    min_pixels: int | None
    max_pixels: int | None
    video_fps: float
    video_max_frames: int
    max_prompt_length: int | None
    min_completion_length: int
    max_completion_length: int
    max_episode_length: int | None
    pack_max_length: int | None


@dataclass(frozen=True)
class AdapterConfig(Config):
    """LoRA."""

    model_name_or_path: str | None
    lora_r: int
    lora_alpha: int
    use_rslora: bool
    lora_target_modules: list[str]
    lora_exclude_modules: str | None
    frozen_parts: set[str]


@dataclass(frozen=True)
class PolicyConfig(Config):
    model_init_kwargs: dict[str, Any]
    attn_implementation: str | None
    fp32_lm_head: bool
    frozen_parts: set[str]
    use_peft: bool
    lora: AdapterConfig
    load_in_4bit: bool
    seed: int
    share_prompt: bool
    gradient_checkpointing: bool
    vision_cache_mb: int
    routing_replay: bool
    temperature: float
    min_completion_length: int


# Ranks


@dataclass(frozen=True)
class OptimizerConfig(Config):
    optim: str
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    decay_biases_and_norms: bool
    max_grad_norm: float
    offload_optimizer: bool


@dataclass(frozen=True)
class EngineConfig(Config):
    deepspeed: str | None
    fsdp_size: int | None
    fsdp_full_shard: bool
    fsdp_cpu_offload: bool
    fsdp_reference_offload: bool
    fsdp_reduce_dtype: str
    ds3_gather_for_generation: bool
    sampler: str
    optimizer: OptimizerConfig


@dataclass(frozen=True)
class WorldConfig(Config):
    ddp_timeout: float
    device: DeviceConfig


# Sampling


@dataclass(frozen=True)
class SamplingConfig(Config):
    max_completion_length: int
    temperature: float
    top_p: float
    top_k: int | None
    min_p: float | None
    repetition_penalty: float
    has_unbounded_filters: bool
    routing_replay: bool
    sampling_batch_size: int | None
    replay_decoding: bool
    host_sampling_noise: bool | None
    share_prompt: bool
    sampler: str


@dataclass(frozen=True)
class ColocatedVllmConfig(Config):
    vllm_tensor_parallel_size: int
    vllm_gpu_memory_utilization: float
    memory_share_is_default: bool
    vllm_enable_sleep_mode: bool
    vllm_dtype: str
    vllm_max_model_len: int | None
    vllm_max_num_batched_tokens: int | None
    vllm_limit_images: int
    vllm_enable_prefix_caching: bool
    vllm_enforce_eager: bool
    vllm_engine_kwargs: dict[str, Any]
    trust_remote_code: bool
    fp32_lm_head: bool
    routing_replay: bool


@dataclass(frozen=True)
class VllmServerConfig(Config):
    vllm_server_urls: list[str]
    vllm_server_timeout: float
    vllm_request_timeout: float
    vllm_retries: int
    vllm_gateway_port: int | None
    vllm_gateway_host: str
    vllm_router_url: str | None
    vllm_router_register_path: str
    vllm_router_remove_path: str
    use_peft: bool
    fp32_lm_head: bool
    routing_replay: bool
    processor_kwargs: dict[str, Any]
    max_anyres_num: int | None
    min_pixels: int | None
    max_pixels: int | None


@dataclass(frozen=True)
class SamplerConfig(Config):
    """Which sampler runs, and how it starts. `SamplingConfig` says how it samples tokens."""

    sampler: str  # builtin, vllm or vllm_server
    sampler_is_required: bool  # --rollout is set, so falling back to the built-in sampler is not allowed
    debug_train: bool
    max_sampler_gap: float | None
    vllm_checksum_steps: int | None
    max_staleness: int
    sampling: SamplingConfig
    device: DeviceConfig
    colocated: ColocatedVllmConfig
    servers: VllmServerConfig


@dataclass(frozen=True)
class RolloutConfig(Config):
    prompts_per_step: int
    num_generations: int
    seed: int
    shuffle: bool
    order_seed: int
    skip_bad_rows: bool
    adv_estimator: str
    online_filtering: bool
    filter_key: str
    filter_low: float | None
    filter_high: float | None
    prompts_per_round: int | None
    max_try_make_batch: int
    routing_replay: bool
    num_iterations: int
    updates_per_pass: int
    debug_rollout: bool
    supervised: bool
    skip_flat_prompts: bool
    max_staleness: int


# Learning


@dataclass(frozen=True)
class AdvantageConfig(Config):
    adv_estimator: str
    advantage_epsilon: float
    gamma: float
    reward_funcs: list[str]
    reward_weights: list[float]
    overlong_penalty_factor: float
    top_entropy_quantile: float
    kl_in_reward: bool
    kl_penalty: str
    mask_truncated_completions: bool
    rollout_is_threshold: list[float]
    rollout_is_level: str
    rollout_is_mode: str
    rollout_is_mask_threshold: list[float]
    rollout_is_veto_threshold: list[float]
    weighs_in_loss: bool


@dataclass(frozen=True)
class LossConfig(Config):
    loss_type: str
    loss_avg_mode: str
    epsilon: float
    epsilon_high: float
    clip_ratio_dual: float | None
    tau_positive: float
    tau_negative: float
    log_prob_diff_min: float
    log_prob_diff_max: float
    beta: float
    use_kl_loss: bool
    kl_penalty: str
    entropy_coef: float
    supervised: bool
    teacher_model: str | None
    teacher_kl_coef: float


@dataclass(frozen=True)
class LearnerConfig(Config):
    advantages: AdvantageConfig
    loss: LossConfig
    updates_per_pass: int
    ppo_epochs: int
    micro_batch_size: int
    pack_max_length: int | None
    logprob_chunk_size: int


@dataclass(frozen=True)
class ScheduleConfig(Config):
    learning_rate: float
    lr_scheduler_type: str
    lr_scheduler_kwargs: dict[str, Any]
    warmup_steps: int
    warmup_ratio: float


@dataclass(frozen=True)
class SamplerCheckConfig(Config):
    max_sampler_gap: float | None
    debug_train: bool
    sampling: SamplingConfig


@dataclass(frozen=True)
class ValidationConfig(Config):
    val_num_generations: int
    val_temperature: float
    val_max_rows: int | None
    seed: int
    skip_bad_rows: bool


@dataclass(frozen=True)
class LoopConfig(Config):
    run_name: str | None
    num_iterations: int
    max_staleness: int
    val_only: bool
    debug_rollout: bool
    supervised: bool
    eval_on_start: bool
    eval_strategy: Strategy
    eval_steps: int | None
    save_strategy: Strategy
    save_steps: int
    keep_best_checkpoint: bool
    hf_interval: int
    kl_type: str
    kl_in_reward: bool
    kl_target: float
    kl_horizon: float
    sync_ref_model: bool
    ref_model_sync_steps: int
    ref_model_mixup_alpha: float
    sampler_check: SamplerCheckConfig
