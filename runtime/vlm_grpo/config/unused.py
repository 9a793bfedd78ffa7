"""Settings that were changed but cannot matter, given the others."""

from pathlib import Path

from vlm_grpo.config import engine_settings, episode_settings, launch_settings, vllm_settings
from vlm_grpo.config.algorithm_settings import KlSettings
from vlm_grpo.config.schema import LoraSettings, Settings
from vlm_grpo.rewards.catalog import plugin_name

_FILTER = "filter_key filter_low filter_high prompts_per_round max_try_make_batch"
_WEIGHTS = "rollout_is_level rollout_is_mode rollout_is_mask_threshold rollout_is_veto_threshold"
_FILES = "reward_type labels_as_text reward_plugin_workers"
_HELD_OUT = (
    "eval_steps eval_on_start keep_best_checkpoint val_num_generations val_temperature val_top_p val_top_k "
    "val_max_rows val_generations_to_log"
)
# A setting: those that take its place, each with the value that turns it off.
OUTRANKED_BY = {
    "gradient_accumulation_steps": {"prompts_per_step": "None"},
    "num_train_epochs": {"max_steps": "-1"},
    "task_type": {"format_prompt": "None"},
    "reward_method": {"is_reward_customized_from_vlm_module": "false"},
    "reward_by_source": {"is_reward_customized_from_vlm_module": "false"},
}


def unused_settings(settings: Settings) -> dict[str, str]:
    """Each such setting, with the reason."""
    s = settings
    held_out = bool(s.val_file_paths or s.val_split_ratio)
    module_rewards = s.is_reward_customized_from_vlm_module
    one_update = s.num_iterations == s.ppo_epochs == s.updates_per_pass == 1 and not s.prompts_per_update
    kl_settings = " ".join(name for name in KlSettings.model_fields if name != "beta")
    situations = (
        (not s.use_peft, " ".join(LoraSettings.model_fields), "use_peft is off"),
        (Path(s.model_name_or_path or "", "config.json").exists(), "base_model", "the model is not an adapter"),
        (s.prompts_per_step, "gradient_accumulation_steps", "prompts_per_step sets the accumulation"),
        (s.max_steps > 0, "num_train_epochs", "max_steps is set"),
        (s.warmup_steps, "warmup_ratio", "warmup_steps is set"),
        (not s.weight_decay, "decay_biases_and_norms", "weight_decay is 0"),
        (s.use_peft, "optim", "LoRA's weights are fp32"),
        (one_update, "epsilon epsilon_high clip_ratio_dual", "with one update a rollout the ratio is always 1"),
        (s.loss_type == "sapo", "epsilon epsilon_high", "sapo does not clip"),
        (s.loss_type in ("sapo", "cispo"), "clip_ratio_dual", f"{s.loss_type} has no dual clip"),
        (s.loss_type != "sapo", "tau_positive tau_negative", "the loss is not sapo"),
        (s.adv_estimator != "reinforce_plus_plus", "gamma", "only reinforce_plus_plus discounts"),
        (s.adv_estimator not in ("grpo", "grpo_passk"), "advantage_epsilon", "this estimator does not divide"),
        (not s.beta, kl_settings, "with beta 0 there is no reference"),
        (s.kl_type == "fixed", "kl_target kl_horizon", "kl_type is fixed"),
        (not s.sync_ref_model, "ref_model_sync_steps ref_model_mixup_alpha", "sync_ref_model is off"),
        (not s.online_filtering, _FILTER, "online_filtering is off"),
        (not s.overlong_buffer_length, "overlong_penalty_factor", "overlong_buffer_length is 0"),
        (not s.rollout_is_threshold, _WEIGHTS, "rollout_is_threshold is not set"),
        (s.rollout_is_mode == "truncate", "rollout_is_mask_threshold", "rollout_is_mode is truncate"),
        (
            (s.question_template or s.format_prompt) and not module_rewards,
            "task_type",
            "your template replaces its",
        ),
        (module_rewards, "reward_method reward_by_source", "the REC rewards grade every row"),
        (
            not {"accuracy", "length"} & set(s.reward_funcs),
            "reward_method reward_by_source",
            "accuracy is not a reward",
        ),
        (not any(map(plugin_name, s.reward_funcs)), _FILES, "no reward is a file"),
        (all(map(plugin_name, s.reward_funcs)), "reward_workers", "no reward is built in"),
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
        (s.routing_replay, "replay_decoding", "routing_replay reads the experts of every step"),
        *episode_settings.unused(s),
        *vllm_settings.unused(s),
        *launch_settings.unused(s),
        *engine_settings.unused(s),
    )
    return {
        name: why for applies, names, why in situations if applies for name in names.split() if s.changed(name)
    }
