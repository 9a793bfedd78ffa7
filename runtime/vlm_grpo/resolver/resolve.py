"""Turns a command line (flags or dotted overrides) into checked settings. Reads only config files."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from vlm_grpo.config.algorithm_settings import PRESETS
from vlm_grpo.config.batch import Batch, idle_ranks, plan_batch
from vlm_grpo.config.episode_settings import BUILT_IN
from vlm_grpo.config.fields import split_on_colons
from vlm_grpo.config.foreign import FOREIGN, OTHER_NAMES, check_foreign
from vlm_grpo.config.recipes import TEMPLATES, recipe_files
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.yaml_file import read_config
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt, raise_errors
from vlm_grpo.core.processes import is_under_torchrun
from vlm_grpo.data.generated import generated_name
from vlm_grpo.resolver.dialects.dotted import add_dotted, is_nested, split_overrides
from vlm_grpo.resolver.dialects.grpo_rec import translate_grpo_rec
from vlm_grpo.resolver.dialects.peft_config import translate_peft_config
from vlm_grpo.resolver.dialects.swift import translate_external_plugins
from vlm_grpo.resolver.dialects.trl import TRL_NAMES, add_trl_config, translate_trl
from vlm_grpo.resolver.dialects.xtuner import add_xtuner, is_xtuner
from vlm_grpo.resolver.flags import parse_flags
from vlm_grpo.resolver.layers import Layers, Place
from vlm_grpo.resolver.parallelism import for_evaluation, without_unmet_of_dialects
from vlm_grpo.resolver.rules import check_settings
from vlm_grpo.resolver.supervised import FIXED, for_cold_start
from vlm_grpo.resolver.unused import OVERRIDDEN_BY, unused_settings

_BF16_BY_DTYPE = {"bfloat16": True, "bf16": True, "float32": False, "fp32": False, "auto": None, "None": None}
_GENERATED_ROWS = 256


@dataclass(frozen=True)
class Resolved:
    settings: Settings
    batch: Batch
    findings: list[Finding]
    # A config file's `env` mapping. It may hold API keys, so it is neither printed nor saved.
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    # Rewards passed as Python functions, by their name in reward_funcs.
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


def resolve_values(
    given: Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    evaluates: bool = False,
    trl_config: Any = None,
) -> Resolved:
    """From lowest to highest priority: the recipe, the config file, the dotted overrides, the flags (`given`).

    `trl_config` is a GRPOConfig object, which takes the place of a config file.
    """
    flags, layers = dict(given), Layers()
    named = [override.removeprefix("config=") for override in overrides if override.startswith("config=")]
    overrides = [override for override in overrides if not override.startswith("config=")]
    path = _config_path([*named, *([flags.pop("config")] if "config" in flags else [])])
    config = read_config(path) if path and not is_xtuner(path) else None
    nested = config if config and is_nested(config) else None
    flat = [config] if config and not nested else []
    recipe = flags.pop("recipe", None) or (flat[0].values.get("recipe") if flat else None)
    if recipe and path and not flat:
        raise InputError(
            "settings-conflict", "A recipe cannot be combined with another project's config.", "Keep one of them."
        )
    if trl_config is not None:
        if recipe or path:
            raise InputError(
                "settings-conflict", "args cannot be combined with a config or a recipe.", "Keep one."
            )
        add_trl_config(layers, trl_config)
    if path and not config:
        add_xtuner(layers, path, flags)
    of_recipe = recipe_files(recipe) if recipe else []
    flat = [*of_recipe, *flat]
    for file in flat:
        source = recipe if file in of_recipe else None
        layers.add(file.values, {name: Place(name, file.path, line, source) for name, line in file.lines.items()})
    layers.values.pop("recipe", None)
    has_base = bool(flat or layers.values)
    overridden = add_dotted(layers, nested, overrides, flags, has_base) if nested or overrides else {}
    # Everything else on the command line overrides the preset of --algorithm, including the dotted overrides.
    kept = {
        name: value for name, value in overridden.items() if name in PRESETS.get(str(flags.get("algorithm")), {})
    }
    layers.add(kept | flags, {name: layers.place(name) for name in kept.keys() - flags.keys()})
    translate_grpo_rec(layers)
    translate_trl(layers, evaluates)
    translate_peft_config(layers)
    translate_external_plugins(layers)
    _drop_unrelated_held_out_rows(layers)
    _use_shipped_template(layers)
    return _validated(layers, evaluates)


def settings_yaml(values: Mapping[str, Any]) -> str:
    """Settings in the form that `--config` reads."""
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True)


def changed_values(settings: Settings) -> dict[str, Any]:
    """The settings that differ from the defaults or from the algorithm's preset. These fully define the run."""
    preset = PRESETS.get(settings.algorithm or "", {})
    values = settings.model_dump()
    return {name: one for name, one in values.items() if settings.changed(name) or preset.get(name, one) != one}


def saved_settings_yaml(settings: Settings) -> str:
    """Resets the settings that apply to one launch only. Repeating them could delete or rewind the run."""
    once = {"overwrite_output_dir": False, "resume_from_checkpoint": None, "val_only": False}
    once["resume_with_changes"] = False
    return settings_yaml(settings.with_values(**once).model_dump())


def _config_path(names: list[Any]) -> Path | None:
    if len(names) > 1 or any(name in (True, "") for name in names):
        raise InputError("bad-argument", "config takes one file.", "Write --config FILE or config=FILE, once.")
    return Path(names[0]).expanduser() if names else None


def _validated(layers: Layers, evaluates: bool) -> Resolved:
    values = {name: value for name, value in layers.values.items() if value is not None}
    findings = layers.findings + [layers.place("torch_dtype").finding(f) for f in _translate_dtype(values)]
    for name in [name for name in values if name not in Settings.model_fields]:
        value = values.pop(name)
        if finding := check_foreign(name, value) if name in FOREIGN else _unknown(name):
            findings.append(layers.place(name).finding(finding))
    if is_under_torchrun():
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        asked = str(values.get("nproc_per_node", ""))
        if "nproc_per_node" not in layers.defaults and asked.isdecimal() and int(asked) > per_node:
            message = f"The settings ask for {asked} ranks per node, but the launcher started {per_node}."
            fix = "Make the launcher start one task per device."
            findings.append(Finding("warning", "fewer-ranks", message, fix))
        values |= {"nproc_per_node": per_node, "nnodes": int(os.environ["WORLD_SIZE"]) // per_node}
    try:
        settings = Settings(**values)
    except ValidationError as error:
        problems = {str(problem["loc"][0]): problem for problem in error.errors()}
        raise_errors([*findings, *(_bad_value(name, layers.place(name), p) for name, p in problems.items())])
        raise
    # The user did not choose the values of a preset, a recipe or a dialect, so these are not reported as unused.
    preset = PRESETS.get(settings.algorithm or "", {})
    unchosen = layers.defaults | {name for name, value in preset.items() if values.get(name) == value}
    settings = _for_episodes(settings, layers)
    settings, turned_off = for_cold_start(settings, values.keys() - unchosen)
    settings = for_evaluation(settings) if evaluates else settings
    settings, unmet = without_unmet_of_dialects(settings, layers)
    findings += [*unmet, *check_settings(settings)]
    unused = unused_settings(settings, evaluates)
    if settings.supervised:  # the cold start sets these itself
        unused = {name: reason for name, reason in unused.items() if name not in FIXED}
    for name, reason in (unused | dict.fromkeys(turned_off, "a cold start samples no replies")).items():
        if name not in unchosen and not layers.place(name).recipe:
            findings.append(_without_effect(name, reason, settings, layers))
    raise_errors(findings)
    batch = plan_batch(settings)
    findings += idle_ranks(batch)
    spelled_out = {
        "prompts_per_step": batch.prompts_per_step,
        "per_device_train_batch_size": batch.micro_batch_size,
    }
    return Resolved(settings.with_values(**spelled_out), batch, findings, layers.variables)


def _without_effect(name: str, reason: str, settings: Settings, layers: Layers) -> Finding:
    """If a setting from a recipe or from a project's defaults overrides `name`, the fix turns that setting off."""
    place, fix = layers.place(name), "Remove it."
    for winner, off in OVERRIDDEN_BY.get(name, {}).items():
        recipe = layers.place(winner).recipe
        if settings.changed(winner) and (recipe or winner in layers.defaults):
            source = f"The recipe {recipe} sets" if recipe else f"{layers.project or 'VLM-R1'}'s defaults set"
            fix = f"{source} {winner}. To use {name} instead, add --{winner} {off}."
    return place.finding(Finding("note", "setting-no-effect", f"{place.spelling} has no effect: {reason}.", fix))


def _for_episodes(settings: Settings, layers: Layers) -> Settings:
    """Make the implicit settings of episodes explicit, so that a saved config resolves to the same run."""
    update: dict[str, Any] = {}
    # A saved config always lists both reward_funcs and add_reward_funcs, so listing them there implies nothing.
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
    return settings.with_values(**update)


def _translate_dtype(values: dict[str, Any]) -> list[Finding]:
    dtype = str(values.pop("torch_dtype", None))
    if dtype not in _BF16_BY_DTYPE:
        message = f"torch_dtype {excerpt(dtype)} is not supported."
        return [Finding("error", "setting-unsupported", message, "Use bfloat16 or float32.")]
    if _BF16_BY_DTYPE[dtype] is None:
        return []
    if "bf16" not in values:
        values["bf16"] = _BF16_BY_DTYPE[dtype]
        return []
    message = "torch_dtype has no effect: bf16 sets the precision."
    return [Finding("note", "setting-no-effect", message, "Remove --torch_dtype.")]


def _unknown(name: str) -> Finding:
    known = [*Settings.model_fields, *FOREIGN, *TRL_NAMES, "config", "recipe", "torch_dtype", "image_root"]
    known += ["peft_config", "external_plugins"]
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


def _drop_unrelated_held_out_rows(layers: Layers) -> None:
    """A recipe's held-out rows measure progress only for the recipe's own training data."""
    held_out, names = layers.values.get("val_file_paths"), split_on_colons(layers.values.get("data_file_paths"))
    if not (held_out and layers.place("val_file_paths").recipe and isinstance(names, list)):
        return
    if all(str(name).partition("@")[0] != held_out.partition("@")[0] for name in names):
        layers.drop("val_file_paths")
        message = f"The recipe's training data is replaced, so its held-out rows, {held_out}, are not used."
        fix = "To validate, add --val_split_ratio 0.05 or --val_file_paths."
        layers.findings.append(Finding("warning", "settings-inferred", message, fix))


def _use_shipped_template(layers: Layers) -> None:
    """`math.jinja` means `math`, unless the working directory has such a file."""
    name = str(layers.values.get("format_prompt"))
    if (stem := name.removesuffix(".jinja")) != name and stem in TEMPLATES and not Path(name).exists():
        layers.values["format_prompt"] = stem
        message = f"There is no {name} in {Path.cwd()}, so the shipped template {stem} is used."
        fix = f"To use your own file, pass its path. To select the shipped template, pass --format_prompt {stem}."
        layers.findings.append(Finding("note", "settings-inferred", message, fix))
