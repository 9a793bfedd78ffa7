"""Extracts the boxes of a reply, and draws them on the image. No torch."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from vlm_grpo.core.findings import printable
from vlm_grpo.data.boxes import Detection, boxes_in, detections_in
from vlm_grpo.rewards.extraction import after_reasoning, given_answers, with_marked_answer

_COLOURS = ("#e6194b", "#0072b2", "#009e73", "#d55e00", "#7b3294", "#8c6d31")
_LABEL_LENGTH = 40


def boxes_of(reply: str) -> list[Detection]:
    """The boxes in the answer. Boxes in the reasoning before the answer are ignored."""
    reply = with_marked_answer(reply, is_box=True)
    answer = [after_reasoning(reply), *given_answers(reply)][-1]
    labelled = [one for one in detections_in(answer) or [] if one.box]
    return labelled or [Detection(box) for box in boxes_in(answer)]


def draw_boxes(image: Image.Image, boxes: list[Detection], path: Path) -> None:
    pen, width = ImageDraw.Draw(image), max(2, min(image.size) // 200)
    font = ImageFont.load_default(max(10, min(image.size) // 30))
    labels = list(dict.fromkeys(one.label for one in boxes))
    for box, label in ((one.box, one.label) for one in boxes if one.box):
        left, right = sorted(min(max(x, 0), image.width - 1) for x in box[::2])
        top, bottom = sorted(min(max(y, 0), image.height - 1) for y in box[1::2])
        colour = _COLOURS[labels.index(label) % len(_COLOURS)]
        pen.rectangle((left, top, right, bottom), outline=colour, width=width)
        if text := " ".join(printable(label or "").split())[:_LABEL_LENGTH]:
            corner = (left + width, top + width)
            pen.rectangle(pen.textbbox(corner, text, font), fill=colour)
            pen.text(corner, text, fill="white", font=font)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
