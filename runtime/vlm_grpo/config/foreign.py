"""Names from VLM-R1, TRL and transformers that are not settings here, and how each name is handled."""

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
        "note", "the rows come from data_file_paths, unless dataset_name is grpo_rec.py's YAML file"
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
        "gradient_checkpointing_kwargs gradient_checkpointing_use_reentrant",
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
    "peft_config": Foreign("error", "LoRA is set by --use_peft, --lora_r and the other lora_ settings", _OFF),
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
