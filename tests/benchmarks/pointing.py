"""Teaches the real SmolVLM to click on a drawn button: a cold start, and then RL with the `point` reward.

python tests/benchmarks/pointing.py runs/pointing

It prints the held-out accuracy of the best constant click, and the accuracy after each stage.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path

import numpy
from PIL import Image, ImageDraw
from transformers import AutoProcessor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support.rows import row, write_jsonl
from tests.support.running import succeed

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Where is the red circle in the image?"
SIDE = 100  # of a picture, in pixels
ROWS = {"train": 240, "val": 200}
SETTINGS = {
    "question_template": "{Question}",
    "reward_funcs": "point",
    "freeze_vision_modules": True,
    "use_peft": True,
    "prompts_per_step": 8,
    "max_completion_length": 12,
    "beta": 0,
}
# The model needs about 100 steps before it begins to use the picture.
COLD_START = {"reply_template": "{Answer}", "learning_rate": 3e-4, "warmup_steps": 8, "max_steps": 140}
COLD_START |= {"lr_scheduler_type": "constant", "per_device_train_batch_size": 8}
RL = {"learning_rate": 1e-4, "max_steps": 80}


def draw_rows(folder, split):
    """Each picture has a red button of a random size, in a cell of an 8 by 8 grid. Returns the buttons' boxes."""
    generator, rows, buttons = random.Random(split), [], []
    for number in range(ROWS[split]):
        (x, y), radius = generator.choices(range(15, 95, 10), k=2), generator.randint(10, 14)
        button = [x - radius, y - radius, x + radius, y + radius]
        image = Image.new("RGB", (SIDE, SIDE), (generator.randint(245, 255),) * 3)
        ImageDraw.Draw(image).ellipse(button, (generator.randint(200, 255), *generator.choices(range(40), k=2)))
        image.save(path := folder / f"{split}-{number}.png")
        rows.append(row(f"<image>{QUESTION}", json.dumps(button), image=str(path)))
        buttons.append(button)
    write_jsonl(folder / f"{split}.jsonl", rows)
    return buttons


def best_constant(boxes):
    """The accuracy of the one click that is inside the most of these boxes."""
    hits = numpy.zeros((SIDE + 1, SIDE + 1))
    for left, top, right, bottom in boxes:
        hits[top : bottom + 1, left : right + 1] += 1
    return hits.max() / len(boxes)


def save_processor(folder):
    """One tile of 256 pixels, which takes a quarter of the time of the model's own 512."""
    values = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}
    AutoProcessor.from_pretrained(MODEL, **values).save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    folder = parser.parse_args().folder
    (data := folder / "data").mkdir(parents=True, exist_ok=True)
    draw_rows(data, "train")
    print(json.dumps({"best_constant": best_constant(draw_rows(data, "val"))}), flush=True)
    inputs = {"data_file_paths": data / "train.jsonl", "processor_name_or_path": save_processor(folder / "tiles")}
    model = MODEL
    for stage, values in {"cold-start": COLD_START, "train": RL}.items():
        start = time.process_time()
        succeed(stage, model_name_or_path=model, output_dir=folder / stage, **SETTINGS, **inputs, **values)
        print(json.dumps({"stage": stage, "cpu_seconds": round(time.process_time() - start)}), flush=True)
        model = folder / stage
    report = succeed("eval", model, baseline_model=folder / "cold-start", data_file_paths=data / "val.jsonl")
    print(json.dumps(report.json))


if __name__ == "__main__":
    main()
