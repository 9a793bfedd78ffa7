"""The settings of a cold start, which usually come from the file of the reinforcement learning run."""

from collections.abc import Collection
from typing import Any

from vlm_grpo.config import algorithm_settings
from vlm_grpo.config.schema import Settings

_SECTIONS = (
    algorithm_settings.ObjectiveSettings,
    algorithm_settings.KlSettings,
    algorithm_settings.UpdateSettings,
    algorithm_settings.FilterSettings,
    algorithm_settings.MismatchSettings,
)
_OTHERS = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "min_completion_length", "max_sampler_gap"),
    *("teacher_model", "teacher_kl_coef", "log_completions", "max_staleness"),
)
# These still have an effect: on the loss, or on the rewards of the held-out rows.
_KEPT = ("loss_avg_mode", "fp32_lm_head", "overlong_buffer_length", "overlong_penalty_factor")
FIXED: dict[str, Any] = {
    **{
        name: Settings.model_fields[name].default
        for name in (*(name for section in _SECTIONS for name in section.model_fields), *_OTHERS)
        if name not in _KEPT
    },
    "num_generations": 1,
    "beta": 0,
}


def for_cold_start(settings: Settings, given: Collection[str]) -> tuple[Settings, list[str]]:
    """Turn off everything that concerns sampled replies, and set the defaults of supervised training.

    `given` names the settings that have a value from the user. Also returns the names of the settings that were
    turned off.
    """
    if not settings.supervised:
        return settings, []
    defaults = {"learning_rate": 1e-4 if settings.use_peft else 1e-5, "loss_avg_mode": "token"}
    defaults |= {} if settings.max_steps > 0 else {"num_train_epochs": 1}
    unused = [name for name, value in FIXED.items() if settings.changed(name) and getattr(settings, name) != value]
    return settings.with_values(**FIXED, **{name: defaults[name] for name in defaults.keys() - set(given)}), unused
