"""Reads saved replies: vlm-grpo's own files, plain rows, and the result files of VLM-R1 and COCO."""

import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vlm_grpo.core.files import require_known_version
from vlm_grpo.core.findings import InputError, excerpt
from vlm_grpo.data.boxes import boxes_in, has_area
from vlm_grpo.data.containers import open_file
from vlm_grpo.data.example import Origin
from vlm_grpo.data.row_parts import answer_text
from vlm_grpo.rewards.catalog import check_method
from vlm_grpo.tools.evaluation.coco import Truth, predictions_of_results
from vlm_grpo.tools.evaluation.predictions import Prediction, first_problem

_REPLY_KEYS = ("response", "model_output", "prediction", "completion")
_FORMAT_FIX = 'Write rows such as {"id": 7, "response": TEXT}, with "ground_truth" if you pass no data file.'
_SCALE_STEPS = 10**9


@dataclass(frozen=True)
class Saved:
    name: str
    predictions: list[Prediction]
    is_scored: bool = False  # by vlm-grpo
    claimed_accuracy: float | None = None  # as computed by VLM-R1's script
    may_repeat_rows: bool = False  # several lines may be replies to the same row


def read_saved(path: Path, annotations: Truth | None) -> Saved:
    name = str(path)
    with closing(open_file(path)) as container:
        records = [(container.origin(index), container.record(index)) for index in range(len(container))]
    for origin, record in records:
        if not isinstance(record, dict):
            raise origin.error("bad-predictions", f"This is not an object: {excerpt(record)}.", _FORMAT_FIX)
    first = records[0][1] if records else {}
    if len(records) == 1 and isinstance(first.get("results"), list) and first["results"]:
        # The entries have no line numbers, so their positions in the list are used instead.
        rows = [_plain(record, Origin(name, number)) for number, record in enumerate(first["results"], start=1)]
        percent = first.get("accuracy")
        return Saved(name, rows, claimed_accuracy=percent / 100 if isinstance(percent, (int, float)) else None)
    if not records or first.get("results") == []:
        raise InputError("no-rows", "The file has no predictions.", "Check that the file is complete.", name)
    if {"image_id", "category_id", "bbox"} <= first.keys():
        if annotations is None:
            raise InputError("setting-missing", "COCO results need annotations.", "Add --coco_annotations.", name)
        return Saved(name, predictions_of_results(records, annotations, name))
    if "format_version" in first:
        return Saved(name, [read_ours(record, origin) for origin, record in records], is_scored=True)
    return Saved(name, [_plain(record, origin) for origin, record in records], may_repeat_rows=True)


def read_ours(record: Any, origin: Origin) -> Prediction:
    """Read a line of predictions.jsonl, or of a run's validation/step-N.jsonl, which has the same main fields."""
    if isinstance(record, dict) and isinstance(version := record.get("format_version"), int):
        require_known_version(version, Path(origin.file))
    return _validated(record, origin)


def _plain(record: Any, origin: Origin) -> Prediction:
    columns = dict(record) if isinstance(record, dict) else {}

    def take(*keys: str) -> Any:
        return next((columns.pop(key) for key in keys if columns.get(key) is not None), None)

    named = [key for key in _REPLY_KEYS if key in columns]
    replies = [columns.pop(named[0])] if named else take("responses")
    if not isinstance(replies, list) or not replies:
        message = f"The row has no reply in {', '.join(_REPLY_KEYS)} or responses: {excerpt(record)}."
        raise origin.error("bad-predictions", message, _FORMAT_FIX)
    # A null reply means that no reply was received.
    texts = [one if isinstance(one, str) else "" if one is None else answer_text(one, origin) for one in replies]
    truth, images = take("ground_truth", "solution", "answer"), take("image", "images") or []
    fields = {
        **vars(origin),
        "id": columns.get("id", columns.get("image_id")),
        "images": images if isinstance(images, list) else [images],
        "question": take("question", "problem"),
        "answer": None if truth is None else answer_text(truth, origin),
        "raw_answer": truth,
        "completions": [{"text": text} for text in texts],
        **{key: take(key) for key in ("method", "image_size", "resized_size")},
    }
    if "model_output" in named:
        fields |= _vlm_r1_view(fields, take("input_size"), take("extracted_answer"))
    prediction = _validated(fields | {"columns": columns}, origin)
    # A data file never names code to run: reward files come from the command line only.
    if prediction.method and (unknown := check_method(prediction.method)):
        raise origin.error(unknown.code, unknown.message, unknown.fix)
    return prediction


def _vlm_r1_view(fields: dict[str, Any], input_size: Any, extracted: Any) -> dict[str, Any]:
    """The fields that describe how VLM-R1's script read the reply. The script's sizes are [height, width]."""
    if isinstance(input_size, list) and isinstance(fields["image_size"], list):
        sizes = {"image_size": fields["image_size"][::-1], "resized_size": input_size[::-1]}
        return sizes | {"reply_box_frame": "resized", "tags_asked": True}
    if extracted == [0, 0, 0, 0]:
        return {"tags_asked": True}  # the script found no box, so a box outside the tags must not count
    # VLM-R1's baseline script rescales boxes and records no sizes. Derive the scale from the box before and after.
    for after in boxes_in(str(extracted)):
        for before in boxes_in(fields["completions"][0]["text"])[:1]:
            if before == after or not has_area(before) or min(*before[2:], *after[2:]) <= 0:
                continue
            scales = (after[2] / before[2], after[3] / before[3])
            if all(math.isclose(before[axis] * scales[axis], after[axis], abs_tol=1e-6) for axis in (0, 1)):
                size = [round(scale * _SCALE_STEPS) for scale in scales]
                return {"image_size": size, "resized_size": [_SCALE_STEPS] * 2, "reply_box_frame": "resized"}
    return {}


def _validated(fields: dict[str, Any], origin: Origin) -> Prediction:
    try:
        return Prediction.model_validate(fields)
    except ValidationError as error:
        raise origin.error("bad-predictions", f"{first_problem(error)}.", _FORMAT_FIX) from error
