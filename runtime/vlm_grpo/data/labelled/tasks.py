"""The question, answer form and reward method that detection and classification data get."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.core.findings import Finding
from vlm_grpo.data.boxes import Box, Frame

DETECTION_METHOD, CLASS_METHOD = "odLength", "all_match"
OVERHANG = 0.01  # the share of a side by which a box may pass the edge, as in Ultralytics
DETECTION_FORM = 'Answer with a JSON list of objects with the keys "bbox_2d" and "label".'


@dataclass(frozen=True)
class LabelledRow:
    """A record whose parts the container has already found, so that no key of the settings is needed."""

    question: str
    answer: str
    images: Sequence[Any]
    videos: Sequence[Any] = ()
    media_root: str = ""
    method: str | None = None  # used if neither the row nor the settings name one
    box_frame: Frame | None = None
    has_default_question: bool = True
    columns: dict[str, Any] = field(default_factory=dict)
    keys_read: frozenset[str] = frozenset()
    warnings: tuple[Finding, ...] = ()


def detection_row(image: str, classes: Sequence[str], objects: Iterable[tuple[Box, str]]) -> LabelledRow:
    """`objects` are boxes in pixels, each with its class."""
    *others, last = dict.fromkeys(classes)
    names = f"{', '.join(others)} and {last}" if others else last
    question = f"Detect every {names}. {DETECTION_FORM}"
    return LabelledRow(question, detection_answer(objects), [image], method=DETECTION_METHOD, box_frame="pixels")


def detection_answer(objects: Iterable[tuple[Box, str]]) -> str:
    items = [{"bbox_2d": rounded(box), "label": label} for box, label in objects]
    return f"```json\n{json.dumps(items, ensure_ascii=False)}\n```" if items else "[]"


def class_question(classes: Iterable[str], medium: str = "image") -> str:
    # Spellings that all_match treats as equal are one class. The shortest of them is listed.
    spellings = sorted(classes, key=lambda name: (-len(name.encode()), name))
    names = {unicodedata.normalize("NFKC", name).casefold().rstrip("."): name for name in spellings}
    return f"Classify the {medium}. Answer with one of: {', '.join(names[key] for key in sorted(names))}."


def rounded(coordinates: Iterable[float]) -> list[float]:
    """To a hundredth of a pixel. Whole numbers are written without a decimal point."""
    values = (round(float(value), 2) for value in coordinates)
    return [int(value) if value.is_integer() else value for value in values]


def within(box: Box, size: tuple[int, int]) -> Box | None:
    """The part of the box that is inside the image. None if that part has no area."""
    left, top, right, bottom = rounded(min(max(value, 0), side) for value, side in zip(box, size * 2, strict=True))
    return (left, top, right, bottom) if right > left and bottom > top else None
