"""ms-swift's grounding rows: `objects` holds the values of the placeholders <ref-object> and <bbox>."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlm_grpo.core.findings import InputError, excerpt
from vlm_grpo.data.boxes import Box, detections_in
from vlm_grpo.data.example import Media, Message, Origin
from vlm_grpo.data.images import stored_layout
from vlm_grpo.data.labelled.tasks import DETECTION_FORM, DETECTION_METHOD, detection_answer, rounded
from vlm_grpo.data.row_parts import answer_text

_PLACEHOLDER = re.compile("<ref-object>|<bbox>")
_FIX = (
    'Write "objects": {"ref": [NAME, ...], "bbox": [[x1, y1, x2, y2], ...]}, with one item for each placeholder.'
)
# By reward method: a word of any prompt that asks for its form, and the request to add to other prompts.
ANSWER_FORMS = {
    DETECTION_METHOD: ("bbox_2d", DETECTION_FORM),
    "iou": ("x1", "Answer with its box as [x1, y1, x2, y2]."),
}


def has_objects(objects: Any) -> bool:
    return isinstance(objects, dict) and bool({"ref", "bbox"} & objects.keys())


class Grounding:
    """A row's messages and reply with their placeholders filled in. Boxes are in pixels, after EXIF rotation."""

    def __init__(
        self, objects: dict[str, Any], messages: Sequence[Message], reply: str | None, origin: Origin
    ) -> None:
        self._origin = origin
        self._refs, boxes = objects.get("ref") or [], objects.get("bbox") or []
        if (
            not isinstance(self._refs, list)
            or not isinstance(boxes, list)
            or not all(map(_is_box_or_point, boxes))
        ):
            raise self._error(f"`objects` cannot be read: {excerpt(objects)}.")
        text = "".join(message.text for message in messages) + (reply or "")
        for placeholder, items in (("<ref-object>", self._refs), ("<bbox>", boxes)):
            if (count := text.count(placeholder)) and count != len(items):
                raise self._error(
                    f"The row has {count} of {placeholder}, and `objects` has {len(items)} for them."
                )
        images = [
            part for one in messages for part in one.parts if isinstance(part, Media) and part.kind == "image"
        ]
        self._boxes = self._in_pixels(boxes, objects, images)
        self._name: str | None = None  # the latest <ref-object>
        self._used_refs = 0
        self._placed: list[tuple[list[float], str | None]] = []
        self.messages = [
            replace(one, parts=tuple(self._filled(part) if isinstance(part, str) else part for part in one.parts))
            for one in messages
        ]
        self.boxes_in_prompt, self._refs_in_prompt = len(self._placed), self._used_refs
        self.reply = reply and self._filled(reply)

    def label(self) -> tuple[str, str] | None:
        """The reply's boxes as a label, and the method that grades it. None if the reply is not about boxes."""
        answer, placed = answer_text(self.reply or "", self._origin), self._placed[self.boxes_in_prompt :]
        if (written := detections_in(answer)) is not None and all(one.box and one.label for one in written):
            return detection_answer(
                (one.box, one.label) for one in written if one.box and one.label
            ), DETECTION_METHOD
        if not placed or any(len(box) != 4 for box, _ in placed):
            return None
        if len(placed) == 1 and self._used_refs == self._refs_in_prompt:
            return json.dumps(placed[0][0]), "iou"
        if not all(name for _, name in placed):
            raise self._error("The reply has several boxes, and no <ref-object> before them names their class.")
        return detection_answer((_box(box), str(name)) for box, name in placed), DETECTION_METHOD

    def _filled(self, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            if match[0] == "<bbox>":
                self._placed.append((self._boxes[len(self._placed)], self._name))
                return json.dumps(self._placed[-1][0])
            self._name = str(self._refs[self._used_refs])
            self._used_refs += 1
            return self._name

        return _PLACEHOLDER.sub(value, text)

    def _in_pixels(
        self, boxes: list[list[float]], objects: dict[str, Any], images: list[Media]
    ) -> list[list[float]]:
        if (kind := objects.get("bbox_type") or "real") not in ("real", "norm1"):
            raise self._origin.error("bad-row", f"bbox_type cannot be {excerpt(kind)}.", "Write real or norm1.")
        if not boxes:
            return []
        if not images or objects.get("image_id") not in (None, [], [0] * len(boxes)):
            message = "The row has boxes that are not on its first image, or has no image."
            raise self._origin.error("bad-row", message, "Put the image with the boxes first in `images`.")
        # ms-swift does not apply EXIF rotation, so its boxes refer to the image as it is stored.
        layout = stored_layout(images[0], self._origin)
        scale = layout.size if kind == "norm1" else (1, 1)
        scaled = [[value * scale[axis % 2] for axis, value in enumerate(box)] for box in boxes]
        return [rounded(layout.shown_box(_box(box * 2))[: len(box)]) for box in scaled]

    def _error(self, message: str) -> InputError:
        return self._origin.error("bad-row", message, _FIX)


def _box(values: Sequence[float]) -> Box:
    return values[0], values[1], values[2], values[3]


def _is_box_or_point(box: Any) -> bool:
    is_list = isinstance(box, list) and len(box) in (2, 4)
    return is_list and all(type(value) in (int, float) and abs(value) < 1e9 for value in box)
