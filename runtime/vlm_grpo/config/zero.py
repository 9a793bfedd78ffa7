"""A DeepSpeed preset or JSON file, checked against the settings. This module does not import torch."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_grpo.config.fields import boolean_word
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt, raise_errors

_ON_HOST = {"device": "cpu", "pin_memory": True}
PRESETS: dict[str, dict[str, Any]] = {
    "zero2": {"stage": 2},
    "zero3": {"stage": 3},
    "zero3_offload": {"stage": 3, "offload_optimizer": _ON_HOST, "offload_param": _ON_HOST},
}
_PASSED_ON = (
    "steps_per_print",
    "wall_clock_breakdown",
    "memory_breakdown",
    "communication_data_type",
    "data_types",
)
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_CHECKED = ("zero_optimization", "bf16", "bfloat16", "fp16", "optimizer", "scheduler", "gradient_clipping")
_IGNORED = ("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer")


@dataclass(frozen=True)
class Zero:
    """The parts of the DeepSpeed config that the settings do not replace. "auto" values are left out."""

    options: dict[str, Any]  # DeepSpeed's zero_optimization
    others: dict[str, Any]
    bf16: bool | None = None

    @property
    def stage(self) -> int:
        return self.options["stage"]

    @property
    def offloads_optimizer(self) -> bool:
        return self.options.get("offload_optimizer", {}).get("device") == "cpu"

    @property
    def offloads_weights(self) -> bool:
        return self.stage == 3 and self.options.get("offload_param", {}).get("device") == "cpu"


def read_zero(settings: Settings, report: Callable[[Finding], None]) -> Zero:
    name = str(settings.deepspeed)
    path = Path(name).expanduser()
    if name in PRESETS:
        return Zero(PRESETS[name], {})
    is_inline = name.lstrip().startswith("{")
    if not is_inline and not path.exists():
        if path.stem not in PRESETS:
            fix = f"{did_you_mean(name, PRESETS)}Name a JSON file, or one of {', '.join(PRESETS)}."
            raise InputError("file-missing", "There is no such DeepSpeed config.", fix, name)
        message = f"{name} does not exist, so the preset {path.stem} is used."
        report(Finding("note", "example-replaced", message, "To use the file, run from its project's folder."))
        return Zero(PRESETS[path.stem], {})
    file = None if is_inline else name
    values = _parsed(name if is_inline else read_text(path, "DeepSpeed config"), file)
    findings = [Finding(f.level, f.code, f.message, f.fix, file) for f in _check_values(values, settings)]
    raise_errors(findings)
    for finding in findings:
        report(finding)
    options = values["zero_optimization"] | {"stage": max(2, values["zero_optimization"]["stage"])}
    return Zero(options, {key: values[key] for key in _PASSED_ON if key in values}, _precision(values))


def _parsed(text: str, file: str | None) -> dict[str, Any]:
    try:
        values = json.loads(text, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v != "auto"})
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        fix = "Fix the syntax. JSON allows no comments and no trailing commas."
        raise InputError("bad-config", f"The DeepSpeed config is not JSON: {error}.", fix, file, line) from error
    options = values.get("zero_optimization") if isinstance(values, dict) else None
    if not isinstance(options, dict) or options.get("stage") not in (0, 1, 2, 3):
        fix = 'Add "zero_optimization": {"stage": 3}, or remove --deepspeed.'
        raise InputError("bad-config", "The DeepSpeed config names no ZeRO stage.", fix, file)
    sections = {key: values[key] for key in _CHECKED[:-1] if key in values}
    sections |= {key: options[key] for key in ("offload_optimizer", "offload_param") if key in options}
    sections["params"] = values["optimizer"].get("params", {}) if type(values.get("optimizer")) is dict else {}
    for key in (key for key, section in sections.items() if not isinstance(section, dict)):
        raise InputError("bad-config", f"{key} is not a JSON object.", "See DeepSpeed's config reference.", file)
    if not isinstance(_precision(values), bool | None):
        message = f"bf16.enabled is {excerpt(_precision(values))}, which is not a boolean."
        raise InputError("bad-config", message, 'Set it to true, false or "auto".', file)
    return values


def _precision(values: dict[str, Any]) -> Any:
    enabled = values.get("bf16", values.get("bfloat16", {})).get("enabled")
    return None if enabled is None else boolean_word(str(enabled))


def _check_values(values: dict[str, Any], settings: Settings) -> Iterator[Finding]:
    options, optimizer = values["zero_optimization"], values.get("optimizer", {})
    known = (*_PASSED_ON, *_BATCH, *_CHECKED, *_IGNORED)
    refused = [key for key in values if key not in known]
    refused += [
        key for key, on in options.items() if on and key.startswith(("zero_quantized", "mics_h", "zenflow"))
    ]
    refused += ["fp16"] * bool(values.get("fp16", {}).get("enabled"))
    refused += ["nvme"] * any(isinstance(one, dict) and one.get("device") == "nvme" for one in options.values())
    if str(optimizer.get("type", "adamw")).lower() not in ("adam", "adamw"):
        refused.append(str(optimizer["type"]))
    for key in refused:
        message = f"DeepSpeed's {excerpt(key)} is not supported."
        yield Finding(
            "error", "setting-unsupported", message, f"{did_you_mean(key, set(known) - {key})}Remove it."
        )
    given = optimizer.get("params", {})
    pairs = (
        ("gradient_clipping", values.get("gradient_clipping"), "max_grad_norm", settings.max_grad_norm),
        ("bf16", _precision(values), "bf16", settings.bf16),
        ("lr", given.get("lr"), "learning_rate", settings.learning_rate),
        ("betas", given.get("betas"), "adam_beta1 and --adam_beta2", [settings.adam_beta1, settings.adam_beta2]),
        ("eps", given.get("eps"), "adam_epsilon", settings.adam_epsilon),
        ("weight_decay", given.get("weight_decay"), "weight_decay", settings.weight_decay),
    )
    for key, theirs, name, ours in pairs:
        if None not in (theirs, ours) and theirs != ours:
            message = f"DeepSpeed's {key} is {excerpt(theirs)}, but the settings have {ours}."
            fix = f'Set it to "auto" in the DeepSpeed config, and use --{name}.'
            yield Finding("error", "settings-conflict", message, fix)
    if "scheduler" in values:
        message = f"DeepSpeed's scheduler has no effect: the schedule is {settings.lr_scheduler_type}."
        yield Finding("warning", "setting-no-effect", message, "Remove it, and use --lr_scheduler_type.")
    if fixed := [key for key in _BATCH if key in values]:
        message = (
            f"These DeepSpeed keys have no effect, because the settings set the batch size: {', '.join(fixed)}."
        )
        yield Finding("note", "setting-no-effect", message, 'Set them to "auto" in the DeepSpeed config.')
    if options["stage"] < 2:
        message = f"ZeRO stage {options['stage']} runs as stage 2, which gives the same update with less memory."
        yield Finding("note", "setting-no-effect", message, "None needed.")
