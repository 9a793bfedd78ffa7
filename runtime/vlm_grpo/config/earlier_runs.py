"""What a stored run keeps of the release that began it, where the same command would now mean something else."""

from collections.abc import Callable, Mapping
from typing import Any

from vlm_grpo.config.recipes import recipe_files
from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import Finding
from vlm_grpo.rewards.catalog import plugin_name


def kept_on_resume(stored: Mapping[str, Any], settings: Settings, report: Callable[[Finding], None]) -> Settings:
    """`stored` are the settings in the checkpoint."""
    kept = _kept_detection_prompt(stored, settings, report)
    was, now = stored.get("labels_as_text", True), settings.labels_as_text
    if now is None:
        kept |= kept_labels(stored, report)
    elif now != was and any(map(plugin_name, settings.reward_funcs)):
        message = f"labels_as_text was {'not set' if was is None else was} and is {now} from here on."
        report(Finding("warning", "settings-inferred", message, "Remove it to continue the run exactly."))
    return settings.model_copy(update=kept)


def kept_labels(stored: Mapping[str, Any], report: Callable[[Finding], None]) -> dict[str, Any]:
    if not _had_text_labels(stored):
        return {}
    message = "labels_as_text is on, since the run began with its labels as text for EasyR1 reward files."
    fix = "None needed. --labels_as_text false gives them as the rows have them."
    report(Finding("note", "settings-inferred", message, fix))
    return {"labels_as_text": True}


def _had_text_labels(stored: Mapping[str, Any]) -> bool:
    """Before there was the setting, reward files always got text."""
    return bool(stored.get("labels_as_text", True)) and any(map(plugin_name, stored.get("reward_funcs") or ()))


def _kept_detection_prompt(
    stored: Mapping[str, Any], settings: Settings, report: Callable[[Finding], None]
) -> dict[str, Any]:
    """The detection recipe used to set task_type, and now has a template of its own."""
    if stored.get("task_type") != "odLength" or settings.task_type:
        return {}
    template = stored.get("question_template")
    if (template or stored.get("format_prompt")) and template == settings.question_template:
        return {"task_type": "odLength"}  # which the user's template replaces, now as then
    if template or settings.question_template != recipe_files("detection")[-1].values["question_template"]:
        return {}
    message = "The run keeps the prompt that it began with, task_type odLength, which does not ask for JSON."
    report(Finding("note", "settings-inferred", message, "For the recipe's prompt, start a new run."))
    return {"task_type": "odLength", "question_template": None}
