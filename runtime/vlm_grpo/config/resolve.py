"""From a command line in either dialect to checked settings. Opens no file but the config."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from vlm_grpo.config.algorithm_settings import PRESETS
from vlm_grpo.config.batch import Batch, idle_ranks, plan_batch
from vlm_grpo.config.easyr1 import add_easyr1
from vlm_grpo.config.easyr1_syntax import is_nested, split_overrides
from vlm_grpo.config.flags import parse_flags
from vlm_grpo.config.foreign import FOREIGN, OTHER_NAMES, judge_foreign
from vlm_grpo.config.grpo_rec import translate_grpo_rec
from vlm_grpo.config.layers import Layers, Place
from vlm_grpo.config.recipes import drop_unrelated_held_out_rows, recipe_files, use_shipped_template
from vlm_grpo.config.rules import check_settings
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.unused import OUTRANKED_BY, unused_settings
from vlm_grpo.config.yaml_file import ConfigFile, read_config
from vlm_grpo.data.generated import generated_name
from vlm_grpo.envs.catalog import BUILT_IN
from vlm_grpo.findings import Finding, InputError, did_you_mean, excerpt, raise_errors

_BF16_BY_DTYPE = {"bfloat16": True, "bf16": True, "float32": False, "fp32": False, "auto": None, "None": None}
_GENERATED_ROWS = 256


@dataclass(frozen=True)
class Resolved:
    settings: Settings
    batch: Batch
    findings: list[Finding]
    # A config file's `env` mapping. It may hold keys, so it is neither printed nor saved.
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    # Rewards given as Python functions, by their name in reward_funcs.
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def require(self, *names: str) -> None:
        raise_errors(
            Finding("error", "setting-missing", f"--{name} is required.", f"Add --{name}; see --help.")
            for name in names
            if not getattr(self.settings, name)
        )


def resolve(arguments: Sequence[str]) -> Resolved:
    overrides, flags = split_overrides(arguments)
    return resolve_values(parse_flags(flags), overrides)


def resolve_values(given: Mapping[str, Any], overrides: Sequence[str] = ()) -> Resolved:
    """From the weakest: a recipe, the config file, EasyR1's overrides, and the flags, which are `given`."""
    flags, layers = dict(given), Layers()
    named = [override.removeprefix("config=") for override in overrides if override.startswith("config=")]
    overrides = [override for override in overrides if not override.startswith("config=")]
    config = _config_file([*named, *([flags.pop("config")] if "config" in flags else [])])
    nested = config if config and is_nested(config) else None
    flat = [config] if config and not nested else []
    recipe = flags.pop("recipe", None) or (flat[0].values.get("recipe") if flat else None)
    if recipe and nested:
        raise InputError(
            "settings-conflict", "A recipe and an EasyR1 file each set everything.", "Keep one of them."
        )
    of_recipe = recipe_files(recipe) if recipe else []
    flat = [*of_recipe, *flat]
    for file in flat:
        source = recipe if file in of_recipe else None
        layers.add(file.values, {name: Place(name, file.path, line, source) for name, line in file.lines.items()})
    layers.values.pop("recipe", None)
    overridden = add_easyr1(layers, nested, overrides, flags, has_base=bool(flat)) if nested or overrides else {}
    # A flag's algorithm lies beneath whatever else the command line sets.
    kept = {
        name: value for name, value in overridden.items() if name in PRESETS.get(str(flags.get("algorithm")), {})
    }
    layers.add(kept | flags, {name: layers.place(name) for name in kept.keys() - flags.keys()})
    translate_grpo_rec(layers)
    drop_unrelated_held_out_rows(layers)
    use_shipped_template(layers)
    return _validated(layers)


def settings_yaml(settings: Settings) -> str:
    """The settings in the form that `--config` reads."""
    return yaml.safe_dump(settings.model_dump(), sort_keys=False, allow_unicode=True)


def saved_settings_yaml(settings: Settings) -> str:
    """Without what was asked of one launch only, which would delete or rewind the run if it were repeated."""
    once = {"overwrite_output_dir": False, "resume_from_checkpoint": None, "val_only": False}
    once["resume_with_changes"] = False
    return settings_yaml(settings.model_copy(update=once))


def _config_file(names: list[Any]) -> ConfigFile | None:
    if len(names) > 1 or any(name in (True, "") for name in names):
        raise InputError("bad-argument", "config takes one file.", "Write --config FILE or config=FILE, once.")
    return read_config(Path(names[0]).expanduser()) if names else None


def _validated(layers: Layers) -> Resolved:
    values = {name: value for name, value in layers.values.items() if value is not None}
    findings = layers.findings + [layers.place("torch_dtype").finding(f) for f in _translate_dtype(values)]
    for name in [name for name in values if name not in Settings.model_fields]:
        value = values.pop(name)
        if finding := judge_foreign(name, value) if name in FOREIGN else _unknown(name):
            findings.append(layers.place(name).finding(finding))
    if is_under_torchrun():
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        asked = str(values.get("nproc_per_node", ""))
        if "nproc_per_node" not in layers.defaults and asked.isdecimal() and int(asked) > per_node:
            message = f"The settings ask for {asked} ranks a node, and the launcher started {per_node}."
            findings.append(Finding("warning", "fewer-ranks", message, "Have it start one task for each device."))
        values |= {"nproc_per_node": per_node, "nnodes": int(os.environ["WORLD_SIZE"]) // per_node}
    try:
        settings = Settings(**values)
    except ValidationError as error:
        problems = {str(problem["loc"][0]): problem for problem in error.errors()}
        raise_errors([*findings, *(_bad_value(name, layers.place(name), p) for name, p in problems.items())])
        raise
    # Nobody chose a preset's, a recipe's or a dialect's own values, so they are not reported as unused.
    preset = PRESETS.get(settings.algorithm or "", {})
    unchosen = layers.defaults | {name for name, value in preset.items() if values.get(name) == value}
    settings = _for_episodes(settings, layers)
    findings += check_settings(settings)
    for name, reason in unused_settings(settings).items():
        if name not in unchosen and not layers.place(name).recipe:
            findings.append(_without_effect(name, reason, settings, layers))
    raise_errors(findings)
    batch = plan_batch(settings)
    findings += idle_ranks(batch)
    spelled_out = {
        "prompts_per_step": batch.prompts_per_step,
        "per_device_train_batch_size": batch.micro_batch_size,
    }
    return Resolved(settings.model_copy(update=spelled_out), batch, findings, layers.variables)


def _without_effect(name: str, reason: str, settings: Settings, layers: Layers) -> Finding:
    """If the setting loses to one that the user never wrote, it is the other that should go."""
    place, fix = layers.place(name), "Remove it."
    for winner, off in OUTRANKED_BY.get(name, {}).items():
        recipe = layers.place(winner).recipe
        if settings.changed(winner) and (recipe or winner in layers.defaults):
            source = f"The recipe {recipe} sets" if recipe else "EasyR1's defaults set"
            fix = f"{source} {winner}. To use {name} instead, add --{winner} {off}."
    return place.finding(Finding("note", "setting-no-effect", f"{place.spelling} has no effect: {reason}.", fix))


def _for_episodes(settings: Settings, layers: Layers) -> Settings:
    """Spells out what episodes take from the absence of a setting, so that a saved config means the same."""
    update: dict[str, Any] = {}
    # Every saved config lists reward_funcs, and with it add_reward_funcs.
    names_rewards = "reward_funcs" in layers.values and not settings.changed("reward_funcs")
    if names_rewards and (
        "add_reward_funcs" not in layers.values
        or layers.place("add_reward_funcs").file != layers.place("reward_funcs").file
    ):
        update["add_reward_funcs"] = True
    if (env := settings.env_of_all_rows) and not settings.data_file_paths:
        built_in = BUILT_IN.get(settings.env_classes.get(env, env))
        if not (built_in and built_in.needs_rows):
            update["data_file_paths"] = [generated_name(max(_GENERATED_ROWS, settings.prompts_per_step or 1))]
    return settings.model_copy(update=update)


def is_under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ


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
    known = [*Settings.model_fields, *FOREIGN, "config", "recipe", "torch_dtype", "image_root"]
    nearest = did_you_mean(OTHER_NAMES.get(name, name), known, "--")
    fix = f"{nearest}`vlm-grpo train --help` lists the settings."
    return Finding("error", "setting-unknown", f"Unknown setting {excerpt(name)}.", fix)


def _bad_value(name: str, place: Place, problem: Mapping[str, Any]) -> Finding:
    message = (
        f"{place.spelling} cannot be {excerpt(problem['input'])}: {problem['msg'].removeprefix('Value error, ')}."
    )
    return place.finding(
        Finding("error", "bad-value", message, f"--{name}: {Settings.model_fields[name].description}")
    )
