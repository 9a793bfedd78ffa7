"""Bounding boxes: coordinate frames, conversion between frames, and parsing boxes from text."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, Literal

Box = tuple[float, float, float, float]  # left, top, right, bottom
# pixels: pixels of the original image, after EXIF rotation. resized: pixels of the model's input.
# norm1000: coordinates from 0 to 1000. unit: coordinates from 0 to 1.
Frame = Literal["pixels", "resized", "norm1000", "unit"]
Syntax = Literal["json", "corners", "list", "box_tokens"]

# GLM writes these markers around its final answer, even if the answer is not a box.
ANSWER_MARKERS = ("<|begin_of_box|>", "<|end_of_box|>")

_NUMBER = r"\s{0,20}(-?[0-9]{1,9}(?:\.[0-9]{1,20})?(?:[eE]-[0-9]{1,2})?)\s{0,20}"
LIST_BOX = re.compile(rf"\[{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}\]")
CORNER_BOX = re.compile(rf"\({_NUMBER},{_NUMBER}\)\s?,\s?\({_NUMBER},{_NUMBER}\)")
_BRACKETED_BOX = re.compile(rf"[(<]{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}[)>]")
_ANY_BOX = re.compile(f"{LIST_BOX.pattern}|{CORNER_BOX.pattern}")
_MAX_COORDINATE = 1e9


@dataclass(frozen=True)
class View:
    """An image's sizes, and the coordinate frames of its label and replies. Boxes refer to a row's first image."""

    size: tuple[int, int] = (1000, 1000)
    resized: tuple[int, int] | None = None
    label_frame: Frame = "pixels"
    reply_frame: Frame = "pixels"

    def convert(self, box: Box, source: Frame, target: Frame = "pixels") -> Box:
        (from_x, from_y), (to_x, to_y) = self.extent(source), self.extent(target)
        return (box[0] * to_x / from_x, box[1] * to_y / from_y, box[2] * to_x / from_x, box[3] * to_y / from_y)

    def convert_point(
        self, point: tuple[float, float], source: Frame, target: Frame = "pixels"
    ) -> tuple[float, float]:
        return self.convert((*point, *point), source, target)[:2]

    def extent(self, frame: Frame) -> tuple[int, int]:
        """The image's lower right corner in that frame."""
        return {
            "pixels": self.size,
            "resized": self.resized or self.size,
            "norm1000": (1000, 1000),
            "unit": (1, 1),
        }[frame]


@dataclass(frozen=True)
class Detection:
    box: Box | None  # None for an item that is not well formed
    label: str | None = None


def has_area(box: Box) -> bool:
    return box[2] > box[0] and box[3] > box[1]


def iou(a: Box, b: Box) -> float:
    overlap = (max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    if not has_area(overlap):
        return 0.0
    return _area(overlap) / (_area(a) + _area(b) - _area(overlap) or math.inf)


def boxes_in(text: str) -> list[Box]:
    """Every `[x1, y1, x2, y2]` and `(x1,y1),(x2,y2)`."""
    found = ([float(number) for number in match.groups() if number] for match in _ANY_BOX.finditer(text))
    return [(left, top, right, bottom) for left, top, right, bottom in found]


def with_square_brackets(text: str) -> str:
    """Rewrites `(x1, y1, x2, y2)` and `<x1, y1, x2, y2>`, which GLM also writes."""
    return _BRACKETED_BOX.sub(r"[\1,\2,\3,\4]", text)


def fenced_blocks(text: str) -> list[str]:
    """The contents of the ```json code blocks. If there are none, the contents of all fenced code blocks."""
    blocks = text.split("```")[1:-1:2]
    return [block[4:] for block in blocks if block[:4].lower() == "json"] or blocks


def detections_in(text: str, fence: int = -1) -> list[Detection] | None:
    """Parse a JSON list of {bbox_2d, label}.

    The texts `None` and `[]` mean that there are no detections. Returns None if the text cannot be parsed.
    """
    body = (fenced_blocks(text) or [text])[fence].strip()
    if body.rstrip(".").lower() == "none":
        return []
    try:
        items = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if isinstance(items, dict) and "bbox_2d" in items:
        items = [items]
    return [_detection(item) for item in items] if isinstance(items, list) else None


def write_box(box: Box, syntax: Syntax) -> str:
    left, top, right, bottom = (f"{value:.5f}".rstrip("0").rstrip(".") for value in box)
    return {
        "json": f'{{"bbox_2d": [{left}, {top}, {right}, {bottom}]}}',
        "corners": f"({left},{top}),({right},{bottom})",
        "list": f"[{left}, {top}, {right}, {bottom}]",
        "box_tokens": f"<|begin_of_box|>[[{left},{top},{right},{bottom}]]<|end_of_box|>",
    }[syntax]


def _detection(item: Any) -> Detection:
    box = item.get("bbox_2d") if isinstance(item, dict) else None
    if not isinstance(box, list) or len(box) != 4:
        return Detection(None)
    if not all(type(value) in (int, float) and abs(value) < _MAX_COORDINATE for value in box):
        return Detection(None)
    label = item.get("label")
    return Detection((box[0], box[1], box[2], box[3]), str(label) if isinstance(label, (str, int)) else None)


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])
