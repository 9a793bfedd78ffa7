"""Fills in the unset values of a model's Usage, from the model family or from the training data."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from vlm_grpo.config.components import DataConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.templates import DEFAULT_TEMPLATE, QUESTION, TASK_TEMPLATES
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.tools.export.usage import Usage, format_prompt_path

_ROW_SETTINGS = ("prompt_key", "answer_key", "image_key", "video_key")


def complete_usage(
    usage: Usage, encoder: Encoder, run: dict[str, Any], report: Callable[[Finding], None]
) -> Usage:
    """`run` has the settings of the vlm-grpo run that trained the model, and is empty for any other model."""
    family, template, jinja = encoder.family, usage.question_template, usage.format_prompt
    if jinja and not format_prompt_path(jinja).is_file():
        message = "The run's question template file does not exist."
        report(Finding("warning", "template-unknown", message, "Pass the file in --format_prompt.", jinja))
        jinja = None
    elif not template and not jinja:
        by_task = TASK_TEMPLATES.get(usage.task_type or "") if family.takes_task_templates else None
        template = by_task or _template_of_rows(run)
        if template is None:
            message = "The model does not record its question template, so questions are sent unchanged."
            fix = "If training used a template, pass it in --question_template or --format_prompt."
            report(Finding("note", "template-unknown", message, fix))
    filled = {
        "question_template": template,
        "format_prompt": jinja,
        "task_type": None,
        "reply_box_frame": usage.reply_box_frame or family.box_frame,
        "resize_first": encoder.resizes_first,
        "reply_prefill": encoder.prefill,
        "reply_endings": encoder.replies.endings,
    }
    return usage.model_copy(update=filled)


def _template_of_rows(run: dict[str, Any]) -> str | None:
    """If a run sets no template, the form of its rows selects one. Returns None if the rows cannot be read."""
    files = run.get("data_file_paths") or []
    if not files or not Path(files[0]).expanduser().exists():
        return None
    settings = Settings(data_file_paths=files[:1], **{name: run.get(name) for name in _ROW_SETTINGS})
    try:
        with closing(open_training_rows(DataConfig.of(settings))) as rows:
            texts = [message.text for message in rows[0].messages] if len(rows) else []
    except InputError:
        return None
    instruction = DEFAULT_TEMPLATE.removeprefix(QUESTION)
    return DEFAULT_TEMPLATE if any(text.endswith(instruction) for text in texts) else QUESTION
