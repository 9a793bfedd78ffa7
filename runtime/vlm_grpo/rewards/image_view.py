"""`image_view`: an image's sizes and coordinate frames as plain JSON, for reward files and environments."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlm_grpo.data.boxes import Frame, View


def reply_to_pixels(coordinates: Sequence[float], image_view: Mapping[str, Any] | None) -> list[float]:
    """Converts a point `[x, y]` or a box `[x1, y1, x2, y2]` of a reply to pixels of the original image."""
    view = view_from(image_view)
    return _to_pixels(coordinates, view, view.reply_frame)


def label_to_pixels(coordinates: Sequence[float], image_view: Mapping[str, Any] | None) -> list[float]:
    """Converts a point or a box of a label to pixels of the original image."""
    view = view_from(image_view)
    return _to_pixels(coordinates, view, view.label_frame)


def image_view_of(view: View) -> dict[str, Any]:
    return {
        "image_size": list(view.size),
        "resized_size": list(view.resized) if view.resized else None,
        "box_frame": view.label_frame,
        "reply_box_frame": view.reply_frame,
    }


def view_from(image_view: Mapping[str, Any] | None) -> View:
    if image_view is None:
        raise ValueError("image_view is None: the row has no image, or a written reply has no image_size")
    if not isinstance(image_view, Mapping):
        raise TypeError("image_view must be the dict of one reply, and not the list for all replies")
    (width, height), resized = image_view["image_size"], image_view["resized_size"]
    frames = image_view["box_frame"], image_view["reply_box_frame"]
    return View((width, height), (resized[0], resized[1]) if resized else None, *frames)


def _to_pixels(coordinates: Sequence[float], view: View, frame: Frame) -> list[float]:
    if isinstance(coordinates, str) or len(coordinates) % 2:
        raise ValueError(f"coordinates must be pairs of numbers, as in [x, y], and not {coordinates!r:.80}")
    pairs = zip(coordinates[::2], coordinates[1::2], strict=True)
    return [value for pair in pairs for value in view.convert_point(pair, frame)]
