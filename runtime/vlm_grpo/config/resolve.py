"""From flags and a config file to checked settings. Opens no file but the config."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from vlm_grpo.config.batch import Batch, plan_batch
from vlm_grpo.config.flags import parse_flags
from vlm_grpo.config.foreign import FOREIGN, judge_foreign
from vlm_grpo.config.rules import check_settings
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.yaml_file import ConfigFile, read_config
from vlm_grpo.findings import Finding, InputError, did_you_mean, excerpt, raise_errors

_ALIASES = {"evaluation_strategy": "eval_strategy", "no_cuda": "use_cpu", "dtype": "torch_dtype"}
_BF16_BY_DTYPE = {"bfloat16": True, "bf16": True, "float32": False, "fp32": False, "auto": None, "None": None}


@dataclass(frozen=True)
class Resolved:
    settings: Settings
    batch: Batch
    findings: list[Finding]
    # A config file's `env` mapping. It may hold keys, so it is neither printed nor saved.
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    def require(self, *names: str) -> None:
        raise_errors(
            Finding("error", "setting-missing", f"--{name} is required.", f"Add --{name}; see --help.")
            for name in names
            if not getattr(self.settings, name)
        )


def resolve(arguments: Sequence[str]) -> Resolved:
    flags = parse_flags(arguments)
    config = ConfigFile("", {}, {})
    if "config" in flags:
        path = flags.pop("config")
        if path is True:
            raise InputError("bad-argument", "--config needs a value.", "Name a YAML file of settings.")
        config = read_config(Path(path).expanduser())
    values = {**config.values, **flags}
    environment = values.pop("env", None) or {}
    if not isinstance(environment, dict):
        raise InputError("bad-value", "env is not a mapping.", "In a config file, env maps variables to values.")
    in_file = replace(config, lines={name: line for name, line in config.lines.items() if name not in flags})
    resolved = resolve_values(values, in_file)
    variables = {str(k): str(v).lower() if isinstance(v, bool) else str(v) for k, v in environment.items()}
    return replace(resolved, environment=variables)


def resolve_values(given: Mapping[str, Any], config: ConfigFile | None = None) -> Resolved:
    def located(name: str, finding: Finding) -> Finding:
        return (
            replace(finding, file=config.path, line=config.lines[name])
            if config and name in config.lines
            else finding
        )

    values = {_ALIASES.get(name, name): value for name, value in given.items() if value is not None}
    findings = [located("torch_dtype", finding) for finding in _translate_dtype(values)]
    for name in [name for name in values if name not in Settings.model_fields]:
        value = values.pop(name)
        if finding := judge_foreign(name, value) if name in FOREIGN else _unknown(name):
            findings.append(located(name, finding))
    if "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ:  # started by torchrun
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        values |= {"nproc_per_node": per_node, "nnodes": int(os.environ["WORLD_SIZE"]) // per_node}
    try:
        settings = Settings(**values)
    except ValidationError as error:
        problems = {str(problem["loc"][0]): problem for problem in error.errors()}
        raise_errors(
            [*findings, *(located(name, _bad_value(name, problem)) for name, problem in problems.items())]
        )
        raise
    findings += check_settings(settings)
    raise_errors(findings)
    batch = plan_batch(settings)
    spelled_out = {
        "prompts_per_step": batch.prompts_per_step,
        "per_device_train_batch_size": batch.micro_batch_size,
    }
    return Resolved(settings.model_copy(update=spelled_out), batch, findings)


def settings_yaml(settings: Settings) -> str:
    """The settings in the form that `--config` reads."""
    return yaml.safe_dump(settings.model_dump(), sort_keys=False, allow_unicode=True)


def _translate_dtype(values: dict[str, Any]) -> list[Finding]:
    dtype = str(values.pop("torch_dtype", None))
    if dtype not in _BF16_BY_DTYPE:
        message = f"torch_dtype {excerpt(dtype)} cannot be honoured."
        return [Finding("error", "setting-unsupported", message, "Use bfloat16 or float32.")]
    if _BF16_BY_DTYPE[dtype] is None:
        return []
    if "bf16" not in values:
        values["bf16"] = _BF16_BY_DTYPE[dtype]
        return []
    message = "torch_dtype has no effect: bf16 sets the precision."
    return [Finding("note", "setting-no-effect", message, "Remove --torch_dtype.")]


def _unknown(name: str) -> Finding:
    nearest = did_you_mean(name, [*Settings.model_fields, *FOREIGN, "config", "torch_dtype"], "--")
    fix = f"{nearest}`vlm-grpo train --help` lists the settings."
    return Finding("error", "setting-unknown", f"Unknown setting {excerpt(name)}.", fix)


def _bad_value(name: str, problem: Mapping[str, Any]) -> Finding:
    message = f"{name} cannot be {excerpt(problem['input'])}: {problem['msg'].removeprefix('Value error, ')}."
    return Finding("error", "bad-value", message, f"--{name}: {Settings.model_fields[name].description}")
