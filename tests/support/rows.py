import json

import numpy as np
from PIL import Image
from vlm_grpo.rollout.compact import expanded


def picture(path, seed=0, size=(64, 48)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR).save(path)
    return path


def video(path, frames, seed=0):
    """Four frames a second, each of one colour."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=4, width=64, height=48)
        for index in range(frames):
            colour = np.random.default_rng([seed, index]).integers(0, 256, 3).tolist()
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), tuple(colour)))))
        container.mux(stream.encode())
    return path


def row(question="What is it?", answer="cat", **extra):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **extra}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(one, ensure_ascii=False) + "\n" for one in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_rollout(path):
    """The groups of a saved step, with their per-token values."""
    return [expanded(record, path) for record in read_jsonl(path)]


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


def video_rows(folder, frames=16):
    """A row with one video, and one with two videos and an image."""
    video(folder / "long.mp4", frames)
    video(folder / "short.mp4", 1, seed=1)
    picture(folder / "a.png")
    both = {"videos": ["short.mp4", "long.mp4"], "images": ["a.png"]}
    rows = [
        {"prompt": "<video>What happens?", "videos": ["long.mp4"], "answer": "x"},
        {"prompt": "Is\n<video> like <image> or\n<video>?", **both, "answer": "x"},
    ]
    return write_jsonl(folder / "videos.jsonl", rows)
