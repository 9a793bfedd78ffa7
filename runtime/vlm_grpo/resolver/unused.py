"""Finds settings that were changed but have no effect, because of the values of other settings."""

from pathlib import Path

from vlm_grpo.config.algorithm_settings import KlSettings
from vlm_grpo.config.distributed_settings import LaunchSettings
from vlm_grpo.config.episode_settings import (
    FOR_EPISODES_ONLY,
    NO_ENVIRONMENT,
    ZOOM,
)
from vlm_grpo.config.schema import LoraSettings, Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.core.processes import is_under_torchrun
from vlm_grpo.resolver.rules import shards_weights
from vlm_grpo.rewards.catalog import plugin_name

_FILTER = "filter_key filter_low filter_high prompts_per_round max_try_make_batch"
_WEIGHTS = "rollout_is_level rollout_is_mode rollout_is_mask_threshold rollout_is_veto_threshold"
_FILES = "reward_type labels_as_text reward_plugin_workers"
_HELD_OUT = (
    "eval_steps eval_on_start keep_best_checkpoint val_num_generations val_temperature val_top_p val_top_k "
    "val_max_rows val_generations_to_log"
)
# setting: {a setting that overrides it: the value that turns the overriding setting off}
OVERRIDDEN_BY = {
    "gradient_accumulation_steps": {"prompts_per_step": "None"},
    "num_train_epochs": {"max_steps": "-1"},
    "task_type": {"format_prompt": "None"},
    "reward_method": {"is_reward_customized_from_vlm_module": "false"},
    "reward_by_source": {"is_reward_customized_from_vlm_module": "false"},
}


def unused_settings(settings: Settings, evaluates: bool = False) -> dict[str, str]:
    """Map each unused setting to the reason. A command that `evaluates` treats all its rows as held out."""
    s = settings
    held_out = evaluates or bool(s.val_file_paths or s.val_split_ratio)
    module_rewards = s.is_reward_customized_from_vlm_module
    one_update = s.num_iterations == s.ppo_epochs == s.updates_per_pass == 1 and not s.prompts_per_update
    kl_settings = " ".join(name for name in KlSettings.model_fields if name != "beta")
    lora_settings = " ".join(name for name in LoraSettings.model_fields if name != "load_in_4bit")
    situations = (
        (not s.use_peft, lora_settings, "use_peft is off"),
        (
            Path(s.model_name_or_path or "", "config.json").exists(),
            "base_model",
            "the model is not a LoRA adapter",
        ),
        (s.prompts_per_step, "gradient_accumulation_steps", "prompts_per_step sets the accumulation"),
        (s.max_steps > 0, "num_train_epochs", "max_steps is set"),
        (s.warmup_steps, "warmup_ratio", "warmup_steps is set"),
        (not s.weight_decay, "decay_biases_and_norms", "weight_decay is 0"),
        (s.use_peft, "optim", "LoRA's weights are fp32"),
        (
            one_update,
            "epsilon epsilon_high clip_ratio_dual",
            "with one update per rollout, the probability ratio is always 1",
        ),
        (s.loss_type == "sapo", "epsilon epsilon_high", "sapo does not clip"),
        (s.loss_type in ("sapo", "cispo"), "clip_ratio_dual", f"{s.loss_type} has no dual clip"),
        (s.loss_type != "sapo", "tau_positive tau_negative", "the loss is not sapo"),
        (s.adv_estimator != "reinforce_plus_plus", "gamma", "only reinforce_plus_plus discounts"),
        (
            s.adv_estimator not in ("grpo", "gdpo", "grpo_passk"),
            "advantage_epsilon",
            "this adv_estimator does not divide by a group's standard deviation",
        ),
        (not s.beta, kl_settings, "with beta 0, there is no reference model"),
        (s.kl_type == "fixed", "kl_target kl_horizon", "kl_type is fixed"),
        (not s.sync_ref_model, "ref_model_sync_steps ref_model_mixup_alpha", "sync_ref_model is off"),
        (not s.supervised, "reply_template", "only cold-start trains on given replies"),
        (not s.teacher_model, "teacher_kl_coef", "there is no teacher_model"),
        (not s.learns_from_rewards, "adv_estimator top_entropy_quantile", "no reward has a weight"),
        (s.debug_train, "skip_flat_prompts", "saved rollouts keep their rows"),
        (not s.online_filtering, _FILTER, "online_filtering is off"),
        (not s.overlong_buffer_length, "overlong_penalty_factor", "overlong_buffer_length is 0"),
        (not (s.rollout_is_threshold or s.max_staleness), _WEIGHTS, "rollout_is_threshold is not set"),
        (
            s.debug_train or s.debug_rollout or s.val_only,
            "max_staleness",
            "the run does not both sample and train",
        ),
        (s.rollout_is_mode == "truncate", "rollout_is_mask_threshold", "rollout_is_mode is truncate"),
        (
            (s.question_template or s.format_prompt) and not module_rewards,
            "task_type",
            "question_template or format_prompt replaces the task's template",
        ),
        (module_rewards, "reward_method reward_by_source", "the REC rewards grade every row"),
        (
            not {"accuracy", "length"} & set(s.reward_funcs) and not _may_zoom(s),
            "reward_method reward_by_source",
            "accuracy is not in reward_funcs",
        ),
        (not any(map(plugin_name, s.reward_funcs)), _FILES, "reward_funcs has no reward file"),
        (all(map(plugin_name, s.reward_funcs)), "reward_workers", "reward_funcs has no built-in reward"),
        (not held_out, _HELD_OUT, "there are no held-out rows"),
        (not held_out and s.eval_strategy != "no", "eval_strategy", "there are no held-out rows"),
        (not s.val_temperature, "val_top_p val_top_k", "val_temperature 0 is greedy"),
        (s.eval_strategy != "steps", "eval_steps", "eval_strategy is not steps"),
        (s.save_strategy != "steps", "save_steps", "save_strategy is not steps"),
        (s.save_strategy == "no", "save_minutes", "save_strategy is no"),
        (not s.save_rollouts_steps, "save_rollouts_gb", "save_rollouts_steps is 0"),
        (s.hf_interval <= 0, "hf_max_keep", "hf_interval is off"),
        (
            not (s.debug_rollout or s.debug_train),
            "debug_rollout_dir",
            "neither debug_rollout nor debug_train is on",
        ),
        (
            s.debug_train,
            "reward_funcs reward_weights",
            "saved rollouts keep their scores",
        ),
        (not s.share_prompt, "vision_cache_mb sampling_batch_size replay_decoding", "share_prompt is off"),
        (s.routing_replay, "replay_decoding", "routing_replay reads the chosen experts after every decode step"),
        *_unused_episodes(s),
        *_unused_vllm(s),
        *_unused_launch(s),
        *_unused_engine(s),
    )
    return {
        name: why for applies, names, why in situations if applies for name in names.split() if s.changed(name)
    }


_FSDP = "fsdp_size fsdp_full_shard fsdp_cpu_offload fsdp_reference_offload fsdp_reduce_dtype"


def _unused_engine(settings: Settings) -> list[tuple[object, str, str]]:
    s = settings
    return [
        (s.deepspeed, "engine", "deepspeed is set"),
        (s.engine != "fsdp" or s.deepspeed, _FSDP, "the engine is not fsdp"),
        (not s.beta or s.use_peft, "fsdp_reference_offload", "there is no separate reference model"),
        (s.deepspeed, "offload_optimizer", "DeepSpeed's config says what is offloaded"),
        (not shards_weights(s), "ds3_gather_for_generation", "the weights are not sharded"),
    ]


def _may_zoom(settings: Settings) -> bool:
    """zoom grades each row with the row's method."""
    return settings.env_classes.get(str(settings.env), settings.env) == ZOOM


def _unused_episodes(settings: Settings) -> list[tuple[object, str, str]]:
    rewards = "reward_weights reward_function_kwargs reward_timeout reward_workers"
    rewards += "" if _may_zoom(settings) else " reward_method reward_by_source"
    only_env = settings.env_of_all_rows and not settings.rewards_apply_to_episodes
    return [
        (settings.env == NO_ENVIRONMENT, FOR_EPISODES_ONLY, "env is none"),
        (only_env, rewards, "without reward_funcs, only the environment rewards an episode"),
    ]


def _unused_launch(settings: Settings) -> list[tuple[object, str, str]]:
    ray_settings = " ".join(name for name in LaunchSettings.model_fields if name.startswith("ray_"))
    return [
        (not settings.ray_max_restarts, "ray_restart_wait", "ray_max_restarts is 0"),
        (settings.launcher != "ray", ray_settings, "the launcher is not ray"),
        (is_under_torchrun(), f"launcher {ray_settings}", "torchrun or srun has started the ranks already"),
    ]


_COLOCATED = (
    "vllm_tensor_parallel_size vllm_gpu_memory_utilization vllm_enable_sleep_mode vllm_dtype vllm_max_model_len "
    "vllm_max_num_batched_tokens vllm_limit_images vllm_enable_prefix_caching vllm_enforce_eager "
    "vllm_engine_kwargs"
)
_ROUTER_PATHS = "vllm_router_register_path vllm_router_remove_path"
_SERVED = (
    "vllm_server_urls vllm_server_timeout vllm_request_timeout vllm_retries vllm_gateway_port vllm_gateway_host "
    f"vllm_router_url {_ROUTER_PATHS}"
)


def _unused_vllm(settings: Settings) -> list[tuple[object, str, str]]:
    rollout = wanted_sampler(settings)
    return [
        (not settings.vllm_router_url, _ROUTER_PATHS, "there is no vllm_router_url"),
        (settings.vllm_gateway_port is None, "vllm_gateway_host", "there is no vllm_gateway_port"),
        (rollout == "vllm_server", _COLOCATED, "for a server, this is an option of `vllm serve`"),
        (rollout == "vllm", _SERVED, "vLLM runs in the training processes"),
        (
            rollout == "builtin",
            f"use_vllm vllm_checksum_steps {_COLOCATED} {_SERVED}",
            "the built-in sampler is used",
        ),
        (settings.rollout in ("vllm", "vllm_server"), "sampling_batch_size", "vLLM makes its own batches"),
        (settings.rollout in ("vllm", "vllm_server"), "host_sampling_noise", "vLLM has its own random numbers"),
        (
            settings.rollout in ("vllm", "vllm_server"),
            "replay_decoding",
            "vLLM does the sampling; see vllm_enforce_eager",
        ),
    ]
