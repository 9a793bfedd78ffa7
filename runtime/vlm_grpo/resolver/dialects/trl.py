"""The settings of TRL's GRPO trainer that have another name or form here."""

import dataclasses
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any, Literal

from pydantic import FiniteFloat, PositiveInt

from vlm_grpo.config.batch import DEFAULT_DEVICE_BATCH
from vlm_grpo.config.fields import boolean_word
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.resolver.dialects.keys import refusal, typed
from vlm_grpo.resolver.layers import Layers

_RENAMED = {
    "cast_lm_head_to_fp32": "fp32_lm_head",
    "shuffle_dataset": "shuffle",
    "num_generations_eval": "val_num_generations",
    "sapo_temperature_pos": "tau_positive",
    "sapo_temperature_neg": "tau_negative",
    "vllm_max_model_length": "vllm_max_model_len",
    "delta": "clip_ratio_dual",
}
_WEIGHTS = tuple(
    f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_max", "clip_min", "cap")
)
_GENERATION_BATCH = ("steps_per_generation", "generation_batch_size")
TRL_NAMES = (
    *_RENAMED,
    *_WEIGHTS,
    *("scale_rewards", "multi_objective_aggregation", "importance_sampling_level", "use_bias_correction_kl"),
    *_GENERATION_BATCH,
)
# TRL's loss types that are PPO's clipped loss, and how each is averaged.
_AVERAGES = {"grpo": "seq", "dapo": "token", "bnpo": "token"}
_NO_BOUND = 1e9
_FIX = "See TRL's GRPOConfig for its values."


def add_trl_config(layers: Layers, config: Any) -> None:
    """Adds the settings of a GRPOConfig object. Unlike with flags, TRL's defaults apply."""
    # A subclass may change a default, so the defaults are those of the base class.
    base = next((one for one in reversed(type(config).__mro__) if one.__name__ == "GRPOConfig"), None)
    if base is None:
        raise InputError(
            "bad-value", "args must be a GRPOConfig of TRL.", "Pass the settings as keyword arguments."
        )
    # A GRPOConfig fills in several fields when it is created, so the defaults must come from another object.
    plain = vars(base(output_dir=config.output_dir, use_cpu=config.use_cpu, bf16=config.bf16))
    given = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if given["max_completion_length"] is None:
        message = "args.max_completion_length cannot be None: a reply needs a limit."
        raise InputError("setting-unsupported", message, "Set it to the longest reply that you want.")
    given.pop("generation_batch_size", None)  # steps_per_generation says the same
    if given.get("steps_per_generation") == given["gradient_accumulation_steps"]:
        del given["steps_per_generation"]
    chosen = {name for name, value in given.items() if name not in plain or value != plain[name]}
    values = {
        name: value.value if isinstance(value, Enum) else value
        for name, value in given.items()
        if name in chosen or name in Settings.model_fields or name in TRL_NAMES
    }
    if values["loss_type"] in ("cispo", "sapo"):
        values["loss_avg_mode"] = "token" if values["loss_type"] == "cispo" else "seq"
    if values["loss_type"] == "cispo":  # TRL's epsilon_high is the bound itself, and there is no lower bound
        values |= {"epsilon": 1, "epsilon_high": (values.get("epsilon_high") or 5.0) - 1}
    layers.add(values)
    layers.defaults, layers.project = values.keys() - chosen, "TRL"


def translate_trl(layers: Layers, evaluates: bool) -> None:
    chosen = [name for name in TRL_NAMES if layers.values.get(name) is not None]
    chosen += ["loss_type"] if str(layers.values.get("loss_type")) in _AVERAGES else []
    if not evaluates:
        _note_other_defaults(layers, chosen)
    _loss(layers)
    _advantages(layers)
    _importance_weights(layers)
    passes, replies = (_take(layers, name, PositiveInt) for name in _GENERATION_BATCH)
    if (passes or replies) and not evaluates:
        _require_same_batch(layers, passes, replies)
    for name, ours in _RENAMED.items():
        if (value := _take(layers, name)) is not None:
            layers.derive(ours, value, name)
    if _take(layers, "use_bias_correction_kl", bool) and _number(layers, "beta", 1):
        # On policy, k3 times the probability ratio has the same gradient as half the squared log-ratio.
        layers.derive("kl_penalty", "mse", "use_bias_correction_kl")
    if "num_generations_eval" in chosen and "val_temperature" not in layers.values:  # TRL does not decode greedily
        layers.derive("val_temperature", layers.values.get("temperature") or 1.0, "num_generations_eval")
    if 0 < (warmup := _number(layers, "warmup_steps", 0)) < 1:  # in transformers 5, a fraction is a ratio
        layers.drop("warmup_steps")
        layers.derive("warmup_ratio", warmup, "warmup_steps")


def _take(layers: Layers, name: str, kind: Any = None) -> Any:
    value = layers.values.pop(name, None)
    if value in (None, "None", "null"):
        return None
    return value if kind is None else typed(value, kind, layers.place(name), _FIX)


def _number(layers: Layers, name: str, default: float) -> float:
    """Reads one of our settings before the settings are validated."""
    if (value := layers.values.get(name)) is None:
        return default
    return float(
        typed(value, FiniteFloat, layers.place(name), f"--{name}: {Settings.model_fields[name].description}")
    )


def _note_other_defaults(layers: Layers, chosen: list[str]) -> None:
    theirs = {"beta": "0", "loss_type": "dapo", "max_completion_length": "512"}
    theirs |= {"use_bias_correction_kl": "true"} if _number(layers, "beta", 0) else {}
    theirs |= {_WEIGHTS[0]: "true"} if boolean_word(layers.values.get("use_vllm")) is True else {}
    if chosen and not layers.project and (unset := [name for name in theirs if name not in layers.values]):
        message = (
            f"{chosen[0]} is read as in TRL, but the settings that you did not pass have vlm-grpo's defaults."
        )
        fix = f"For TRL's defaults, add {' '.join(f'--{name} {theirs[name]}' for name in unset)}."
        layers.findings.append(Finding("note", "settings-inferred", message, fix))
    if chosen and layers.values.get("loss_type") == "cispo" and "loss_avg_mode" not in layers.values:
        message = "loss_type cispo is vlm-grpo's: it clips the ratio to 1 - epsilon and 1 + epsilon_high."
        fix = "For TRL's cispo with its bound of 5, pass --epsilon 1 --epsilon_high 4 --loss_avg_mode token."
        layers.findings.append(Finding("warning", "settings-inferred", message, fix))


def _loss(layers: Layers) -> None:
    kind = str(layers.values.get("loss_type"))
    if kind == "dr_grpo":
        problem = "TRL divides this loss by a constant, and the trainer has no such average"
        fix = "The nearest is --loss_type dapo. For Dr. GRPO's advantages, add --scale_rewards none."
        raise refusal(kind, layers.place("loss_type"), "setting-unsupported", problem, fix)
    if kind in _AVERAGES:
        layers.derive("loss_avg_mode", _AVERAGES[kind], "loss_type")
        layers.drop("loss_type")
    if kind == "bnpo":
        message = "loss_type bnpo is read as dapo, so the loss does not depend on the micro-batches."
        layers.findings.append(Finding("note", "settings-inferred", message, "None needed."))
    level = _take(layers, "importance_sampling_level", Literal["token", "sequence", "sequence_token"])
    if level not in (None, "token"):
        layers.derive("loss_type", "gspo" if level == "sequence" else "gspo_token", "importance_sampling_level")
    elif level and layers.values.get("loss_type") in ("gspo", "gspo_token"):
        layers.derive("loss_type", "default", "importance_sampling_level")


def _advantages(layers: Layers) -> None:
    name = "multi_objective_aggregation"
    aggregation = _take(layers, name, Literal["sum_then_normalize", "normalize_then_sum"])
    scale = boolean_word(_take(layers, "scale_rewards"))
    if scale not in (None, True, False, "group", "none", "gdpo"):
        problem = "advantages are divided by a group's standard deviation, or not at all"
        fix = "Use group or none. --adv_estimator reinforce_plus_plus and gdpo normalise over the step."
        raise refusal(scale, layers.place("scale_rewards"), "setting-unsupported", problem, fix)
    if aggregation == "normalize_then_sum":
        layers.derive("adv_estimator", "gdpo", name)
    elif scale is not None:
        estimator = "gdpo" if scale == "gdpo" else "dr_grpo" if scale in (False, "none") else "grpo"
        layers.derive("adv_estimator", estimator, "scale_rewards")


def _importance_weights(layers: Layers) -> None:
    named = [name for name in _WEIGHTS if name in layers.values]
    has_no_upper = layers.values.get(_WEIGHTS[2], 0) in (None, "None", "null")
    modes = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
    kinds = (bool, modes, float, float, float)
    is_on, mode, upper, lower, cap = (_take(layers, *pair) for pair in zip(_WEIGHTS, kinds, strict=True))
    if is_on is False and layers.values.get("rollout_is_threshold"):
        layers.derive("rollout_is_threshold", [], _WEIGHTS[0])
    if not named or is_on is False:
        return
    if boolean_word(layers.values.get("use_vllm")) is not True:
        if chosen := [name for name in named if name not in layers.defaults]:
            message = f"{chosen[0]} has no effect: as in TRL, it applies only with use_vllm."
            layers.findings.append(Finding("note", "setting-no-effect", message, "Remove it."))
        return
    level, action = (mode or "sequence_mask").split("_")
    layers.derive("rollout_is_level", level, named[0])
    layers.derive("rollout_is_mode", action, named[0])
    layers.derive(
        "rollout_is_threshold", [cap or upper or (_NO_BOUND if has_no_upper else 3.0), lower or 0], named[0]
    )


def _require_same_batch(layers: Layers, passes: int | None, replies: int | None) -> None:
    """A step samples one batch. So TRL's generation batch must be that of a step."""
    per_pass = _number(layers, "per_device_train_batch_size", DEFAULT_DEVICE_BATCH)
    per_pass *= _number(layers, "nproc_per_node", 1) * _number(layers, "nnodes", 1)
    per_update = per_pass * _number(layers, "gradient_accumulation_steps", 1)
    group, sampled = _number(layers, "num_generations", 8) or 1, replies or (passes or 1) * per_pass
    if sampled == (_number(layers, "prompts_per_step", 0) * group or per_update) or not per_update:
        return
    name, updates = _GENERATION_BATCH[bool(replies)], max(1, round(sampled / per_update))
    fix = (
        f"Use --prompts_per_step {sampled / group:g} --optimizer_steps {updates}. A step here is one generation "
        f"batch, so divide max_steps and the other step counts by {updates}."
    )
    problem = "it differs from the batch of a step"
    raise refusal(replies or passes, layers.place(name), "setting-unsupported", problem, fix)


def translate_dataset_name(layers: Layers) -> None:
    values: Mapping[str, Any] = layers.values
    name = str(values.get("dataset_name") or "")
    is_data = "/" in name or os.path.exists(name)  # VLM-R1's scripts pass a placeholder
    if not is_data or any(map(values.get, ("data_file_paths", "dataset_config", "env"))):
        return
    layers.drop("dataset_name")
    split = _take(layers, "dataset_train_split", str)
    layers.derive("data_file_paths", [f"{name}@{split}" if split else name], "dataset_name")
    if values.get("eval_strategy") in ("steps", "epoch") and not values.get("val_file_paths"):
        layers.derive(
            "val_file_paths", [f"{name}@{_take(layers, 'dataset_test_split') or 'test'}"], "dataset_name"
        )
