"""Names from VLM-R1, TRL, ms-swift and transformers that are not settings here, and how each name is handled."""

from dataclasses import dataclass
from typing import Any

from vlm_grpo.core.findings import Finding, Level, excerpt

_OFF = ("false", "f", "no", "n", "0", "0.0", "none", "null", "")


@dataclass(frozen=True)
class Foreign:
    level: Level
    reason: str
    # Values that match what the trainer already does. These cause no finding.
    accepted_values: tuple[str, ...] = ()


def _each(names: str, entry: Foreign) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), entry)


FOREIGN: dict[str, Foreign] = {
    "dataset_name": Foreign(
        "note", "the rows come from data_file_paths, unless that is not set and this is a path or a Hub name"
    ),
    **_each(
        "dataset_config dataset_train_split dataset_test_split",
        Foreign("note", "splits are named in data_file_paths and val_file_paths, as NAME@SPLIT"),
    ),
    "arrow_cache_dir": Foreign("note", "rows are read directly from their files"),
    "cache_implementation": Foreign("note", "the sampler keeps its own cache"),
    "remove_unused_columns": Foreign("note", "every column is passed to the rewards", _OFF),
    "lora_dropout": Foreign(
        "note", "dropout is off, so that the sampler and the learner use the same policy", _OFF
    ),
    "lora_task_type": Foreign("error", "only CAUSAL_LM adapters can be trained", ("causal_lm",)),
    **_each(
        "gradient_checkpointing_kwargs gradient_checkpointing_use_reentrant activation_checkpointing_kwargs",
        Foreign("note", "checkpointing is always non-reentrant"),
    ),
    "per_device_eval_batch_size": Foreign("note", "evaluation decodes sampling_batch_size replies at a time"),
    "push_to_hub": Foreign("warning", "nothing is uploaded; use `vlm-grpo checkpoint export` with --upload", _OFF),
    "fp16": Foreign("error", "float16 overflows in the policy ratio; use bf16", _OFF),
    "vllm_guided_decoding_regex": Foreign("error", "the sampler has no guided decoding", _OFF),
    "lora_modules_to_save": Foreign("error", "with LoRA, only the adapter is trained", _OFF),
    **_each(
        "load_in_8bit use_dora",
        Foreign("error", "8-bit loading and DoRA are not supported", _OFF),
    ),
    "vllm_device": Foreign(
        "note", "colocated vLLM uses each rank's device, and a server uses its own devices", ("auto",)
    ),
    "vllm_mode": Foreign("error", "to use vLLM servers, pass their URLs in --vllm_server_urls", ("colocate",)),
    **_each("vllm_server_host vllm_server_port vllm_server_base_url", Foreign("error", "use --vllm_server_urls")),
    "ddp_find_unused_parameters": Foreign("note", "a missing gradient always counts as zero"),
    "local_rank": Foreign("note", "ranks are read from the environment"),
    **_each("dataloader_num_workers dataloader_pin_memory", Foreign("note", "there is no DataLoader")),
    **_each(
        "logging_dir logging_strategy logging_first_step log_level disable_tqdm",
        Foreign("note", "every step goes to metrics.jsonl, and logging_steps sets what is printed"),
    ),
    **_each(
        "do_train do_eval",
        Foreign("note", "the command always trains, and it validates if there are held-out rows"),
    ),
    "save_safetensors": Foreign("note", "weights are always saved as safetensors", ("true",)),
    "tf32": Foreign("note", "fp32 products keep full precision; use bf16 for speed", _OFF),
    # Other fields of TRL's GRPOConfig
    **_each(
        "vllm_structured_outputs_regex generation_kwargs",
        Foreign("error", "only the settings of the section Sampling reach the sampler", _OFF),
    ),
    "use_adaptive_entropy": Foreign("error", "the entropy bonus has a fixed weight, entropy_coef", _OFF),
    "off_policy_mask_threshold": Foreign("error", "see rollout_is_mode mask and rollout_is_veto_threshold", _OFF),
    "router_aux_loss_coef": Foreign("error", "no auxiliary loss is added for the routers", _OFF),
    "max_tool_calling_iterations": Foreign("error", "tools are environments; use env and max_turns", _OFF),
    **_each(
        "tools environment_factory rollout_func env_variant multi_turn_scheduler",
        Foreign("error", "multi-turn episodes are set by env and env_config", _OFF),
    ),
    **_each(
        "reward_model reward_model_name_or_path reward_model_plugin reward_processing_classes",
        Foreign("error", "load the reward model in a reward file, and name that in reward_funcs", _OFF),
    ),
    "callbacks": Foreign("error", "there are no callbacks; read metrics.jsonl, or use report_to", _OFF),
    "optimizers": Foreign("error", "the optimizer is set by optim and lr_scheduler_type", _OFF),
    "processing_class": Foreign("error", "use processor_name_or_path and processor_kwargs", _OFF),
    **_each(
        "label_smoothing_factor neftune_noise_alpha optim_args optim_target_modules lora_target_parameters",
        Foreign("error", "the trainer has no such method", _OFF),
    ),
    "bnb_4bit_quant_type": Foreign("error", "4-bit weights are always NF4", ("nf4",)),
    **_each(
        "fsdp fsdp_config parallelism_config accelerator_config",
        Foreign("error", "sharding is set by engine and the fsdp_ settings", _OFF),
    ),
    "activation_checkpointing": Foreign("error", "use gradient_checkpointing", _OFF),
    "auto_find_batch_size": Foreign("warning", "use `vlm-grpo plan` to find settings that fit", _OFF),
    **_each(
        "load_best_model_at_end metric_for_best_model greater_is_better",
        Foreign("warning", "the final model is that of the last step; see keep_best_checkpoint", _OFF),
    ),
    **_each(
        "train_sampling_strategy ignore_data_skip",
        Foreign("warning", "shuffle sets the order of the rows, and a resumed run keeps it", (*_OFF, "random")),
    ),
    **_each(
        "hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision "
        "log_completions_hub_repo project trackio_space_id trackio_bucket_id trackio_static_space_id",
        Foreign("note", "nothing is uploaded"),
    ),
    "disable_dropout": Foreign("note", "dropout is always off", ("true",)),
    **_each(
        "entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target vespo_k_pos vespo_lambda_pos "
        "vespo_k_neg vespo_lambda_neg",
        Foreign("note", "it belongs to a method that is not supported"),
    ),
    **_each(
        "log_multimodal num_completions_to_print log_unique_prompts log_on_each_node log_level_replica debug "
        "logging_nan_inf_filter include_num_input_tokens_seen skip_memory_metrics wandb_log_unique_prompts",
        Foreign("note", "metrics and rollouts are written to the run folder"),
    ),
    **_each(
        "eval_delay prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps "
        "include_for_metrics batch_eval_metrics bf16_full_eval fp16_full_eval do_predict",
        Foreign("note", "validation samples and scores replies, as the val_ settings say"),
    ),
    **_each(
        "use_liger_kernel use_liger_loss liger_kernel_config torch_compile torch_compile_backend "
        "torch_compile_mode use_cache torch_empty_cache_steps average_tokens_across_devices pad_to_multiple_of "
        "use_transformers_paged use_transformers_continuous_batching transformers_continuous_batching_config "
        "vllm_model_impl vllm_group_port ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend "
        "dataloader_drop_last dataloader_persistent_workers dataloader_prefetch_factor dataloader_in_order "
        "dataloader_multiprocessing_context label_names length_column_name dataset_streaming full_determinism "
        "save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint ignore_bias_buffers "
        "use_bnb_nested_quant bnb_4bit_quant_storage",
        Foreign("note", "the trainer makes this choice automatically"),
    ),
}

# Other trainers' names for our settings. They are used only in suggestions, because the meanings differ in detail.
OTHER_NAMES = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "model": "model_name_or_path",
    "model_path": "model_name_or_path",
    "batch_size": "per_device_train_batch_size",
    "max_new_tokens": "max_completion_length",
    "max_response_length": "max_completion_length",
    "kl_coef": "beta",
    "lora_rank": "lora_r",
    "use_lora": "use_peft",
    "dataset": "data_file_paths",
    "val_dataset": "val_file_paths",
    "image_dir": "image_folders",
}


def check_foreign(name: str, value: Any) -> Finding | None:
    entry = FOREIGN[name]
    words = value if isinstance(value, list) else [value]
    if all(str(word).lower() in entry.accepted_values for word in words):
        return None
    if entry.level == "error":
        message = f"{name} {excerpt(value)} is not supported: {entry.reason}."
        return Finding("error", "setting-unsupported", message, f"Remove --{name}.")
    return Finding(entry.level, "setting-no-effect", f"{name} has no effect: {entry.reason}.", f"Remove --{name}.")
