import json

import numpy as np
from PIL import Image


def picture(path, seed=0, size=(64, 48)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR).save(path)
    return path


def row(question="What is it?", answer="cat", **extra):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **extra}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(one, ensure_ascii=False) + "\n" for one in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def mixed_rows(folder):
    """Rows of no, one and two images, of unequal sizes. b.png serves three of them."""
    for seed, (name, size) in enumerate({"a": (64, 48), "b": (56, 112), "c": (90, 20), "d": (30, 30)}.items()):
        picture(folder / f"{name}.png", seed, size)
    rows = [
        row("No picture here, only a somewhat longer question?"),
        row("<image>One?", image="a.png"),
        row("<image><image>Two?", image=["b.png", "c.png"]),
        row("<image>The same again?", image="b.png"),
        row("Twice the same", image=["d.png", "d.png"]),
        row("Swapped", image=["c.png", "b.png"]),
    ]
    return write_jsonl(folder / "rows.jsonl", rows)
