"""Points on an image: parsing them from the text of a reply, and writing them in a model family's syntax."""

import re

from vlm_grpo.data.boxes import CORNER_BOX, LIST_BOX, Box, Syntax, with_square_brackets

Point = tuple[float, float]  # x, y

_NUMBER = r"(-?(?:[0-9]{1,9}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})(?:[eE]-[0-9]{1,2})?)"
_SPACE = r"\s{0,20}"
_PAIR = rf"{_SPACE}{_NUMBER}(?:{_SPACE},{_SPACE}|\s{{1,20}}){_NUMBER}{_SPACE}"
_VALUE = rf"[0-9]{{0,2}}[\"']?{_SPACE}[=:]{_SPACE}[\"']?{_NUMBER}"
_X, _Y, _BETWEEN = rf"\b[xX]{_VALUE}", rf"\b[yY]{_VALUE}", r"[\"',\s]{1,40}"
_POINT = re.compile(rf"[(\[]{_PAIR}[)\]]|<point>{_PAIR}</point>|{_X}{_BETWEEN}{_Y}|\A{_PAIR}\Z")
_Y_FIRST = re.compile(rf"{_Y}{_BETWEEN}{_X}")
# In JSON or a call, x1, y1, x2 and y2 name a box. As attributes of <points>, they name two points.
_NAMED_BOX = re.compile(rf"(?<=[{{(])[\"'\s]{{0,20}}(?=x1){_X}{_BETWEEN}{_Y}{_BETWEEN}{_X}{_BETWEEN}{_Y}")


def points_in(text: str, box_syntax: Syntax = "json") -> list[Point]:
    """The distinct points that the text names. A box stands for its centre, unless it holds one of the points.

    `(x1,y1),(x2,y2)` is a box for a family with the syntax `corners`, and two points for any other.
    """
    text = with_square_brackets(text)
    boxes: list[Box] = []
    for pattern in (LIST_BOX, _NAMED_BOX, *([CORNER_BOX] if box_syntax == "corners" else [])):
        boxes += [(float(a), float(b), float(c), float(d)) for a, b, c, d in pattern.findall(text)]
        text = pattern.sub(";", text)
    points = [(x, y) for x, y in (map(float, filter(None, groups)) for groups in _POINT.findall(text))]
    points += [(float(x), float(y)) for y, x in _Y_FIRST.findall(_POINT.sub(";", text))]
    centres = [centre_of(box) for box in boxes if not (points and is_inside(points[0], box))]
    return list(dict.fromkeys(points + centres))


def centre_of(box: Box) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def is_inside(point: Point, box: Box) -> bool:
    """The edge is inside. The margin absorbs the rounding of a conversion between frames."""
    margin = 1e-6
    return box[0] - margin <= point[0] <= box[2] + margin and box[1] - margin <= point[1] <= box[3] + margin


def write_point(point: Point, syntax: Syntax) -> str:
    x, y = (f"{value:.5f}".rstrip("0").rstrip(".") for value in point)
    return {
        "json": f'{{"point_2d": [{x}, {y}]}}',
        "corners": f"({x},{y})",
        "list": f"[{x}, {y}]",
        "box_tokens": f"<|begin_of_box|>[[{x},{y}]]<|end_of_box|>",
    }[syntax]
