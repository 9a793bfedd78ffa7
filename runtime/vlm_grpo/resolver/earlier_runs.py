"""Keeps a resumed run's behaviour if the release that started the run read the same command differently."""

from collections.abc import Callable, Mapping
from typing import Any

from vlm_grpo.config.recipes import recipe_files
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding
from vlm_grpo.rewards.catalog import plugin_name


def kept_on_resume(stored: Mapping[str, Any], settings: Settings, report: Callable[[Finding], None]) -> Settings:
    """`stored` holds the settings in the checkpoint."""
    kept = _kept_detection_prompt(stored, settings, report)
    was, now = stored.get("labels_as_text", True), settings.labels_as_text
    if now is None:
        kept |= kept_labels(stored, report)
    elif now != was and any(map(plugin_name, settings.reward_funcs)):
        message = f"labels_as_text was {'not set' if was is None else was} and is {now} from here on."
        fix = "To continue the run unchanged, remove --labels_as_text."
        report(Finding("warning", "settings-inferred", message, fix))
    if settings.host_sampling_noise is None and stored.get("host_sampling_noise", True):
        kept["host_sampling_noise"] = True
    return settings.with_values(**kept)


def kept_labels(stored: Mapping[str, Any], report: Callable[[Finding], None]) -> dict[str, Any]:
    if not _had_text_labels(stored):
        return {}
    message = "labels_as_text is on, because this run has passed labels to EasyR1 reward files as text so far."
    fix = "None needed. To pass the labels as the rows store them, use --labels_as_text false."
    report(Finding("note", "settings-inferred", message, fix))
    return {"labels_as_text": True}


def _had_text_labels(stored: Mapping[str, Any]) -> bool:
    """Releases without labels_as_text always passed text to reward files."""
    return bool(stored.get("labels_as_text", True)) and any(map(plugin_name, stored.get("reward_funcs") or ()))


def _kept_detection_prompt(
    stored: Mapping[str, Any], settings: Settings, report: Callable[[Finding], None]
) -> dict[str, Any]:
    """In earlier releases, the detection recipe set task_type instead of question_template."""
    if stored.get("task_type") != "odLength" or settings.task_type:
        return {}
    template = stored.get("question_template")
    if (template or stored.get("format_prompt")) and template == settings.question_template:
        return {"task_type": "odLength"}  # has no effect on the prompt, because the user's template replaces it
    if template or settings.question_template != recipe_files("detection")[-1].values["question_template"]:
        return {}
    message = "The run keeps the prompt that it began with, task_type odLength, which does not ask for JSON."
    report(Finding("note", "settings-inferred", message, "To use the recipe's prompt, start a new run."))
    return {"task_type": "odLength", "question_template": None}
