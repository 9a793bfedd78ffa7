"""Filling in what a model's usage leaves to its family or to its training data."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.templates import DEFAULT_TEMPLATE, QUESTION, TASK_TEMPLATES
from vlm_grpo.export.usage import Usage, format_prompt_path
from vlm_grpo.findings import Finding, InputError
from vlm_grpo.models.encoding import Encoder

_ROW_SETTINGS = ("prompt_key", "answer_key", "image_key", "video_key")


def completed(usage: Usage, encoder: Encoder, run: dict[str, Any], report: Callable[[Finding], None]) -> Usage:
    """`run` is the settings of the run that trained the model, if it was ours."""
    adapter, template, jinja = encoder.adapter, usage.question_template, usage.format_prompt
    if jinja and not format_prompt_path(jinja).is_file():
        message = "The question template of the run is no longer there."
        report(Finding("warning", "template-unknown", message, "Name it in --format_prompt.", jinja))
        jinja = None
    elif not template and not jinja:
        by_task = TASK_TEMPLATES.get(usage.task_type or "") if adapter.takes_task_templates else None
        template = by_task or _template_of_rows(run)
        if template is None:
            message = "The model does not say how its questions were worded in training, so they go as they are."
            fix = "If training used a template, give it in --question_template or --format_prompt."
            report(Finding("note", "template-unknown", message, fix))
    filled = {
        "question_template": template,
        "format_prompt": jinja,
        "task_type": None,
        "reply_box_frame": usage.reply_box_frame or adapter.box_frame,
        "resize_first": encoder.resizes_first,
        "reply_prefill": encoder.prefill,
        "reply_endings": encoder.replies.endings,
    }
    return usage.model_copy(update=filled)


def _template_of_rows(run: dict[str, Any]) -> str | None:
    """With no template among the settings, the form of the rows decided. None when they are out of reach."""
    files = run.get("data_file_paths") or []
    if not files or not Path(files[0]).expanduser().exists():
        return None
    settings = Settings(data_file_paths=files[:1], **{name: run.get(name) for name in _ROW_SETTINGS})
    try:
        with closing(open_training_rows(settings)) as rows:
            texts = [message.text for message in rows[0].messages] if len(rows) else []
    except InputError:
        return None
    instruction = DEFAULT_TEMPLATE.removeprefix(QUESTION)
    return DEFAULT_TEMPLATE if any(text.endswith(instruction) for text in texts) else QUESTION
