"""A drawn data set: how many shapes are in the picture?"""

import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many shapes are there? Answer with a number."
COUNTS = range(1, 7)
_SIDE = 512
_COLOURS = ("crimson", "royalblue", "forestgreen", "darkorange", "purple", "black")


def write_rows(folder: Path, name: str, rows: int, seed: int) -> Path:
    """Every count is equally common, so no constant answer scores above chance."""
    generator = random.Random(seed)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for index in range(rows):
        count, image = COUNTS[index % len(COUNTS)], f"images/{name}_{index}.png"
        _draw(count, generator).save(folder / image)
        turns = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": str(count)}]
        lines.append(json.dumps({"image": image, "conversations": turns}) + "\n")
    path = folder / f"{name}.jsonl"
    path.write_text("".join(lines), encoding="utf-8")
    return path


def _draw(count: int, generator: random.Random) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen = ImageDraw.Draw(image)
    centres: list[tuple[int, int]] = []
    while len(centres) < count:
        x, y = centre = (generator.randint(60, _SIDE - 60), generator.randint(60, _SIDE - 60))
        if all(math.dist(centre, other) > 125 for other in centres):
            centres.append(centre)
            radius = generator.randint(30, 42)
            shape = generator.choice((pen.ellipse, pen.rectangle))
            shape((x - radius, y - radius, x + radius, y + radius), fill=generator.choice(_COLOURS))
    return image
