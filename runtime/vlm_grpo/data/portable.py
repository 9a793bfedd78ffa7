"""A row of any file format as a JSON record that can be stored in another folder."""

import base64
import os
from dataclasses import replace
from typing import Any

from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example, Media, Part
from vlm_grpo.data.rows import RowOptions, read_row
from vlm_grpo.data.templates import QUESTION, Templates


def portable_record(rows: Dataset, index: int) -> dict[str, Any]:
    """With the same settings, the record gives the same prompt, label and reward method as the row."""
    number, position = rows.rows[index].tolist()
    source, example = rows.sources[number], rows[index]
    record, options = source.container.record(position), source.options
    untemplated = read_row(record, example.origin, replace(options, templates=Templates(QUESTION)))
    # The options of a plain JSONL file. A meta file or a list of data sets may have changed these.
    templates = replace(options.templates, treat_all_as_vlm_r1=False)
    later = replace(options, media_root="", system_message=None, templates=templates)
    # A chat prompt gets no default template, and a conversation does.
    chat, conversation = _as_chat(untemplated, options), _as_conversation(untemplated, options, record)
    forms = (
        [conversation, chat] if isinstance(record, dict) and record.get("conversations") else [chat, conversation]
    )
    matching = (form for form in forms if _chat(read_row(form, example.origin, later)) == _chat(example))
    form = next(matching, None) or _as_chat(example, options)
    has_one_method = len({one.options.method for one in rows.sources}) == 1
    if has_one_method and read_row(form, example.origin, later).method == example.method:
        return form
    return form | {"accu_reward_method": example.method}


def _as_chat(example: Example, options: RowOptions) -> dict[str, Any]:
    fields = _columns(example, options)
    if fields.get(options.answer_keys[0]) is None:
        fields[options.answer_keys[0]] = example.ground_truth
    prompt = {"messages": _chat(example), "tools": example.tools} if example.tools else _chat(example)
    return {options.prompt_keys[0]: prompt} | fields


def _as_conversation(example: Example, options: RowOptions, record: Any) -> dict[str, Any]:
    written = record.get("conversations") if isinstance(record, dict) else None
    turns = written or [
        {"from": "human", "value": example.question},
        {"from": "gpt", "value": example.ground_truth},
    ]
    media = {
        keys[0]: sources
        for kind, keys in (("image", options.image_keys), ("video", options.video_keys))
        if (sources := [_source(one) for one in example.media if one.kind == kind])
    }
    return media | {"conversations": turns} | _columns(example, options)


def _columns(example: Example, options: RowOptions) -> dict[str, Any]:
    """Leaves out the columns that a reader would take for the row's prompt or media."""
    taken = (options.prompt_keys[0], "conversations", *options.image_keys, *options.video_keys)
    return {name: value for name, value in example.columns.items() if name not in taken}


def _chat(example: Example) -> list[dict[str, Any]]:
    return [{"role": message.role, "content": list(map(_content, message.parts))} for message in example.messages]


def _content(part: Part) -> dict[str, str]:
    return (
        {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind, part.kind: _source(part)}
    )


def _source(media: Media) -> str:
    if isinstance(media.source, str):
        return os.path.abspath(media.source)
    return f"data:;base64,{base64.b64encode(media.source).decode()}"
