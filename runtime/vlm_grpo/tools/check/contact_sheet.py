"""One image that shows several rows, with each label's boxes drawn where the rewards will read them."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vlm_grpo.core.findings import InputError
from vlm_grpo.data.boxes import Frame, View
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.data.images import load_image
from vlm_grpo.training.preflight.labels import label_boxes

_CELLS, _COLUMNS, _SIDE, _CAPTION = 16, 4, 320, 46
_MAX_ROWS_TRIED = 512


def draw_contact_sheet(rows: Dataset, frame: Frame, path: Path) -> int:
    """Draws a random sample of the rows, including rows with bad boxes. Returns the number of rows drawn."""
    cells: list[Image.Image] = []
    for index in np.random.RandomState(0).permutation(len(rows))[:_MAX_ROWS_TRIED]:
        try:
            cell = _cell(rows[index], frame)
        except InputError:
            continue  # the row checks report this error
        cells += [cell] if cell else []
        if len(cells) == _CELLS:
            break
    if cells:
        height = _SIDE + _CAPTION
        sheet = Image.new(
            "RGB", (min(len(cells), _COLUMNS) * _SIDE, math.ceil(len(cells) / _COLUMNS) * height), "white"
        )
        for number, cell in enumerate(cells):
            sheet.paste(cell, (number % _COLUMNS * _SIDE, number // _COLUMNS * height))
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path)
    return len(cells)


def _cell(example: Example, frame: Frame) -> Image.Image | None:
    media = next((media for media in example.media if media.kind == "image"), None)
    if media is None:
        return None
    image = load_image(media, example.origin)
    scale = (_SIDE - 8) / max(image.size)
    view = View(image.size, resized=(max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    cell = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
    cell.paste(image.resize(view.extent("resized")), (0, _CAPTION))
    pen = ImageDraw.Draw(cell)
    for box in label_boxes(example):
        left, top, right, bottom = (min(max(v, 0), _SIDE) for v in view.convert(box, frame, "resized"))
        corners = (min(left, right), min(top, bottom) + _CAPTION, max(left, right), max(top, bottom) + _CAPTION)
        pen.rectangle(corners, outline="white", width=4)  # keeps the box visible on a red background
        pen.rectangle(corners, outline="red", width=2)
    question = " ".join(example.question.split())
    lines = (
        f"{Path(example.origin.file).name}:{example.origin.line}",
        question[-58:],
        " ".join(example.answer.split())[:58],
    )
    pen.multiline_text((2, 4), "\n".join(lines), fill="black")
    return cell
