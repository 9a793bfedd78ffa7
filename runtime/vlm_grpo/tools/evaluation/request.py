"""An evaluation request: the options of `eval`, and the trainer's settings that also apply to evaluation."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlm_grpo.config import schema
from vlm_grpo.config.distributed_settings import LaunchSettings
from vlm_grpo.config.episode_settings import EpisodeSettings
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import VllmSettings
from vlm_grpo.config.yaml_file import read_config
from vlm_grpo.core.findings import Finding, InputError, excerpt
from vlm_grpo.core.processes import is_under_torchrun
from vlm_grpo.data.containers import is_hub_name, open_file
from vlm_grpo.data.dataset_list import is_dataset_list, read_dataset_list
from vlm_grpo.data.generated import GeneratedRows
from vlm_grpo.resolver.dialects.dotted import is_nested, split_overrides
from vlm_grpo.resolver.dialects.xtuner import is_xtuner
from vlm_grpo.resolver.earlier_runs import kept_labels
from vlm_grpo.resolver.flags import parse_flags
from vlm_grpo.resolver.resolve import Resolved, resolve_values
from vlm_grpo.rewards.catalog import SHAPES
from vlm_grpo.tools.evaluation.predictions import box_method
from vlm_grpo.tools.export.usage import read_usage, run_settings

TEMPLATES = {"question_template", "format_prompt", "task_type"}
ROWS = {*schema.DataSettings.model_fields, "seed"} - {"shuffle"}
REWARDS = {*schema.RewardSettings.model_fields, "overlong_buffer_length", "overlong_penalty_factor"}
_MACHINE = {
    *LaunchSettings.model_fields,
    *VllmSettings.model_fields,
    *("accelerator", "ddp_timeout", "engine", "fsdp_size", "fsdp_cpu_offload", "ds3_gather_for_generation"),
}
# These settings control where and how fast replies are computed. They do not change the replies.
PLACEMENT = _MACHINE | {"use_cpu", "attn_implementation", "share_prompt", "vision_cache_mb", "sampling_batch_size"}
_LOCAL_MODEL = {
    *(name for name in schema.ModelSettings.model_fields if not name.startswith("freeze_")),
    *EpisodeSettings.model_fields,
    *PLACEMENT,
    *("fp32_lm_head", "min_completion_length", "val_top_k"),
}
_SAMPLING = {"max_completion_length", "val_num_generations", "val_temperature", "val_top_p"}
USED = ROWS | REWARDS | _LOCAL_MODEL | _SAMPLING | {"val_max_rows"}
_FOR_TRAINING = {*Settings.model_fields, "lora_task_type", "lora_modules_to_save", "lora_dropout", "use_dora"}
_FOR_TRAINING -= USED
_FOR_ENDPOINTS = {"model_name_or_path", "min_pixels", "max_pixels", "chat_template_kwargs", "sampling_batch_size"}
_WITH_VAL_COUNTERPART = ("temperature", "top_p", "top_k", "num_generations")
_HELD_OUT = ("val_file_paths", "val_image_folders", "val_split_ratio")


@dataclass(frozen=True)
class Options:
    run: str | None = None
    predictions: str | None = None
    endpoint: str | None = None
    endpoint_model: str | None = None
    baseline_model: str | None = None  # "" means the model that the run started from
    baseline_predictions: str | None = None
    coco_annotations: str | None = None
    vlm_r1_rows: int | None = None
    output_dir: str | None = None
    overwrite_output_dir: bool = False

    @property
    def loads_weights(self) -> bool:
        return not (self.predictions or self.endpoint) or self.baseline_model is not None


@dataclass(frozen=True)
class Request:
    options: Options
    resolved: Resolved

    @property
    def settings(self) -> Settings:
        return self.resolved.settings


def resolve_request(options: Options, arguments: Sequence[str]) -> Request:
    overrides, words = split_overrides(arguments)
    flags = parse_flags(words)
    has_config = bool(overrides or {"config", "recipe"} & flags.keys())
    findings = list(_without_effect(flags, options))
    if options.run:
        if has_config or "model_name_or_path" in flags:
            message = (
                "A run folder has its own model and settings, so it cannot be combined with a config or a model."
            )
            fix = "Remove the run folder, or remove the config and --model_name_or_path."
            raise InputError("settings-conflict", message, fix)
        inherited = _settings_of_run(options.run, needs_model=not options.predictions)
        if "reward_funcs" in flags or "labels_as_text" in flags:
            inherited.pop("labels_as_text", None)  # the run's value was meant for its own reward files
        else:
            inherited |= kept_labels(inherited, findings.append)
    elif has_config or options.predictions:
        inherited = {}
    else:
        inherited = _usage_of(flags, findings) or _vlm_r1_template(flags, findings)
    has_rows = bool(options.run or overrides) or _config_names_rows(flags.get("config"))
    given = inherited | _chosen_rows(flags, None if has_rows else options.coco_annotations or options.predictions)
    # A flag with the value None overrides the value in a config file.
    resolved = resolve_values(given | dict.fromkeys(_FOR_TRAINING), overrides, evaluates=True)
    resolved = replace(resolved, settings=_with_trained_split(resolved.settings))
    # The user did not pass those None flags, so they do not count as a second dialect.
    findings += [finding for finding in resolved.findings if flags or finding.code != "dialects-mixed"]
    _require_answer_reward(resolved.settings)
    findings += _limit_findings(resolved.settings, flags, options)
    if not options.predictions and (name := resolved.settings.model_name_or_path):
        findings += _model_findings(name, resolved.settings, flags, options)
    if options.baseline_model == "":
        options = replace(options, baseline_model=_starting_model(resolved.settings))
    return Request(options, replace(resolved, findings=findings))


def evaluated_files(settings: Settings) -> list[str]:
    return settings.val_file_paths or settings.data_file_paths


def _settings_of_run(folder: str, needs_model: bool) -> dict[str, Any]:
    if not (trained := run_settings(Path(folder).expanduser())):
        fix = "Name a run folder or one of its checkpoints. For any other model, use --model_name_or_path."
        raise InputError("model-unreadable", "This folder is not from a vlm-grpo run.", fix, folder)
    if needs_model and not any(Path(folder).expanduser().glob("*.safetensors")):
        fix = "Name one of the run's checkpoints, or create a model with `vlm-grpo checkpoint export`."
        raise InputError("model-unreadable", "The folder has no complete model yet.", fix, folder)
    return {name: value for name, value in trained.items() if name not in _MACHINE} | {
        "model_name_or_path": folder
    }


def _order_seed(trained: Mapping[str, Any]) -> int:
    return Settings.model_construct(
        **{key: trained[key] for key in ("seed", "data_seed") if key in trained}
    ).order_seed


def _with_trained_split(settings: Settings) -> Settings:
    """Keep the run's held-out split if `seed` is changed for sampling. A new split would include trained rows."""
    if not (settings.val_split_ratio and settings.model_name_or_path) or settings.data_seed is not None:
        return settings
    trained = run_settings(Path(settings.model_name_or_path).expanduser())
    if not trained.get("val_split_ratio") or _order_seed(trained) == settings.seed:
        return settings
    return settings.with_values(data_seed=_order_seed(trained))


def _is_trained_split(settings: Settings, trained: Mapping[str, Any]) -> bool:
    """Whether the held-out split equals the run's. The split is drawn from all files, after rows are skipped."""
    names = ["val_split_ratio", "skip_overlong_prompts"]
    if settings.skip_bad_rows or settings.skip_overlong_prompts:
        names.append("max_prompt_length")
    files = [
        list(map(os.path.realpath, one or []))
        for one in (settings.data_file_paths, trained.get("data_file_paths"))
    ]
    return (
        bool(settings.val_split_ratio)
        and all(
            getattr(settings, name) == trained.get(name, Settings.model_fields[name].default) for name in names
        )
        and settings.order_seed == _order_seed(trained)
        and files[0] == files[1]
    )


def _usage_of(flags: Mapping[str, Any], findings: list[Finding]) -> dict[str, Any]:
    """The preprocessing settings that the model folder records. Rewards are code, and are never taken from it."""
    usage = read_usage(flags["model_name_or_path"]).settings() if flags.get("model_name_or_path") else {}
    # The box frame is read separately for each model, because the baseline may be of another model family.
    replaced = {"reply_box_frame", *flags} | (TEMPLATES if TEMPLATES & flags.keys() else set())
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    if taken := [name for name, value in usage.items() if name not in replaced and value != defaults[name]]:
        message = f"These settings were taken from the model's training: {', '.join(taken)}."
        findings.append(Finding("note", "settings-inferred", message, "None needed; flags override them."))
    return {name: value for name, value in usage.items() if name not in replaced}


def _vlm_r1_template(flags: Mapping[str, Any], findings: list[Finding]) -> dict[str, Any]:
    """VLM-R1's evaluation inputs do not include the template that VLM-R1's scripts wrap them in."""
    path = Path(str(flags.get("val_file_paths") or flags.get("data_file_paths")).partition(":")[0]).expanduser()
    if TEMPLATES & flags.keys() or not path.is_file():
        return {}
    with closing(open_file(read_dataset_list(path, [])[0].path if is_dataset_list(path) else path)) as container:
        first = container.record(0) if len(container) else None
    if not isinstance(first, dict) or not {"problem", "normal_caption"} & first.keys():
        return {}
    if "image" not in first or box_method([str(first.get("solution"))]) != "iou":
        return {}
    message = "These are VLM-R1's evaluation rows, so they get VLM-R1's rec template."
    fix = "To use another template, pass --question_template."
    findings.append(Finding("note", "settings-inferred", message, fix, str(path)))
    return {"task_type": "rec"}


def _config_names_rows(name: Any) -> bool:
    if not name or not isinstance(name, str):
        return False
    if is_xtuner(path := Path(name).expanduser()):
        return True
    config = read_config(path)
    return is_nested(config) or bool(config.values.get("data_file_paths") or config.values.get("val_file_paths"))


def _chosen_rows(flags: Mapping[str, Any], placeholder_file: str | None) -> dict[str, Any]:
    """The flags, adjusted so that files on the command line override a config's held-out rows.

    image_folders and reward_method have one entry per file in data_file_paths. So if data_file_paths is not set,
    it is filled with val_file_paths or `placeholder_file`.
    """
    if flags.get("val_file_paths"):
        values = {"val_split_ratio": None, **flags}
        if "data_file_paths" not in flags and {"image_folders", "reward_method"} & flags.keys():
            folders = flags.get("val_image_folders") or flags.get("image_folders")
            values |= {"data_file_paths": flags["val_file_paths"], "image_folders": folders}
            values |= {"val_image_folders": folders} if folders else {}
        return values
    if "data_file_paths" in flags:
        return dict.fromkeys(_HELD_OUT) | dict(flags)
    return {"data_file_paths": [placeholder_file], **flags} if placeholder_file else dict(flags)


def _without_effect(flags: Mapping[str, Any], options: Options) -> Iterator[Finding]:
    for name in _WITH_VAL_COUNTERPART:
        if name in flags:
            message = f"{name} has no effect: it applies only to training, and evaluation uses val_{name}."
            yield Finding("warning", "setting-no-effect", message, f"To sample, pass --val_{name}.")
    groups = {"they apply only to training": _FOR_TRAINING - {*_WITH_VAL_COUNTERPART}}
    if not options.loads_weights and options.endpoint:
        groups["the server runs the model"] = _LOCAL_MODEL - _FOR_ENDPOINTS
    elif not options.loads_weights:
        groups["the replies are read from a file"] = _LOCAL_MODEL | _SAMPLING | {"max_prompt_length"}
    elif options.predictions and options.baseline_model:
        groups["the replies are read from a file"] = {"model_name_or_path"}
    for reason, names in groups.items():
        if unused := [name for name in flags if name in names]:
            message = f"These settings have no effect, because {reason}: {', '.join(unused)}."
            yield Finding("note", "setting-no-effect", message, "None needed.")


def _limit_findings(settings: Settings, flags: Mapping[str, Any], options: Options) -> Iterator[Finding]:
    if settings.val_max_rows and options.vlm_r1_rows:
        message = "val_max_rows has no effect: vlm_r1_rows selects the rows."
        yield Finding("note", "setting-no-effect", message, "Remove val_max_rows.")
    elif settings.val_max_rows and "val_max_rows" not in flags and not is_under_torchrun():
        message = (
            f"val_max_rows from the training settings limits this evaluation to {settings.val_max_rows:,} rows."
        )
        yield Finding("note", "settings-inferred", message, "To evaluate all rows, pass --val_max_rows None.")


def _require_answer_reward(settings: Settings) -> None:
    answer_rewards = [reward for reward in settings.reward_funcs if reward not in SHAPES]
    if not answer_rewards and not (settings.env_of_all_rows or settings.env_classes):
        message = "No reward checks the answer, so there is no accuracy to report."
        raise InputError("settings-conflict", message, "Add accuracy to --reward_funcs.")


def _model_findings(name: str, settings: Settings, flags: Mapping[str, Any], options: Options) -> list[Finding]:
    findings = []
    trained = run_settings(Path(name).expanduser())
    usage = read_usage(name).settings()
    if trained:
        usage |= {key: trained.get(key) for key in (*TEMPLATES, "max_pixels", "min_pixels")}
    prompt_settings = usage.keys() - {"max_completion_length", "format_prompt", "reply_box_frame"}
    if differing := sorted(key for key in prompt_settings if usage[key] != getattr(settings, key)):
        listed = ", ".join(f"{key} {excerpt(usage[key])}" for key in differing)
        message = f"The model was trained with other settings: {listed}."
        fix = "Remove your values for these settings, unless you intend the difference."
        findings.append(Finding("warning", "differs-from-training", message, fix))
    seen = set(map(os.path.realpath, trained.get("data_file_paths") or []))
    for file in [] if _is_trained_split(settings, trained) else evaluated_files(settings):
        # A folder or a Hub dataset has separate training and held-out splits, which are compared by content.
        has_splits = not settings.val_split_ratio and (os.path.isdir(file) or is_hub_name(Path(file)))
        if os.path.realpath(file) in seen and not (has_splits or GeneratedRows.is_named(file)):
            message = "The model was trained on this file, so the figures overstate its performance."
            findings.append(Finding("warning", "held-out-overlap", message, "Pass --val_file_paths.", file))
    config = flags.get("config")
    run = Path(config).expanduser().parent if isinstance(config, str) else Path(options.output_dir or "")
    if not options.endpoint and run_settings(run).get("model_name_or_path") == name:
        message = f"This evaluates {name}, which is the starting model of the run in {run}, not the trained model."
        fix = f"To evaluate the trained model, run `vlm-grpo eval {run}`."
        findings.append(Finding("warning", "starting-model", message, fix))
    return findings


def _starting_model(settings: Settings) -> str:
    trained = run_settings(Path(settings.model_name_or_path or "").expanduser())
    if not settings.model_name_or_path or not trained.get("model_name_or_path"):
        message = (
            "--baseline_model has no value, and the model is not from a run, so its starting model is unknown."
        )
        raise InputError("setting-missing", message, "Pass --baseline_model NAME.")
    return str(trained["model_name_or_path"])
