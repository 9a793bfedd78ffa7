"""From a parsed record to an Example."""

import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from vlm_grpo.data.example import Example, Media, Message, Origin
from vlm_grpo.data.templates import DEFAULT_TEMPLATE, fill_template
from vlm_grpo.findings import excerpt

_ROW_SHAPE = (
    'Write rows as {"image": "a.jpg", "conversations": '
    '[{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]}.'
)


@dataclass(frozen=True)
class RowOptions:
    """What the settings say about the rows of one file."""

    media_root: str = ""
    method: str = "default"
    template: str = DEFAULT_TEMPLATE


def read_row(record: Any, origin: Origin, options: RowOptions) -> Example:
    if not isinstance(record, dict):
        raise origin.error("bad-row", f"The row is not an object: {excerpt(record)}.", _ROW_SHAPE)
    turns = record.get("conversations")
    if (
        not isinstance(turns, list)
        or len(turns) < 2
        or not all(isinstance(t, dict) and "value" in t for t in turns)
    ):
        raise origin.error("bad-row", "The row needs `conversations` with a question and an answer.", _ROW_SHAPE)
    if not isinstance(turns[0]["value"], str):
        raise origin.error("bad-row", f"The question is not text: {excerpt(turns[0]['value'])}.", _ROW_SHAPE)
    paths = record.get("image") or []
    images = [_image(path, origin, options) for path in (paths if isinstance(paths, list) else [paths])]
    question = turns[0]["value"].replace("<image>", "")
    return Example(
        messages=(Message("user", (*images, fill_template(options.template, question))),),
        question=question,
        answer=answer_text(turns[1]["value"], origin),
        origin=origin,
        method=str(record.get("accu_reward_method") or options.method),
        columns={k: v for k, v in record.items() if k not in ("image", "conversations", "accu_reward_method")},
    )


def answer_text(value: Any, origin: Origin) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        raise origin.error("bad-row", f"The answer is {json.dumps(value)}.", "Give the row an answer.")
    if isinstance(value, str):
        return re.sub(r"</?answer>", "", value).strip()
    return json.dumps(value, ensure_ascii=False)


def _image(path: Any, origin: Origin, options: RowOptions) -> Media:
    if not isinstance(path, str):
        raise origin.error("bad-row", f"The image is not a path: {excerpt(path)}.", _ROW_SHAPE)
    return Media(os.path.join(options.media_root, path.replace("\\", "/")))
