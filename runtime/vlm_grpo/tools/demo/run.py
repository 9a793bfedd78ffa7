"""Generates the data, trains, compares held-out accuracy before and after, diagnoses the run, and exports it."""

import itertools
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageDraw

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError
from vlm_grpo.resolver.resolve import resolve_values
from vlm_grpo.tools.demo import reward
from vlm_grpo.tools.demo import run as counting
from vlm_grpo.tools.diagnostics.sources import read_history
from vlm_grpo.tools.diagnostics.verdict import diagnose
from vlm_grpo.tools.export.exporter import ExportOptions, export_checkpoint
from vlm_grpo.tools.report.page import ReportOptions, write_report
from vlm_grpo.training.checkpoints.run_folder import RunFolder
from vlm_grpo.training.session import run_training

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEPS = 24
TRAINING_ROWS = 36
HELD_OUT_ROWS = 36


@dataclass(frozen=True)
class DemoResult:
    before: float
    after: float
    # The share of replies that state any count. If this share does not change, the gain does not come from format.
    parse_rate_before: float
    parse_rate_after: float
    held_out_rows: int
    output_dir: str
    verdict: str
    summary: str
    report: str
    export: str


def unused_folder() -> Path:
    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def run_demo(output_dir: Path, model: str, steps: int, seed: int, console: Console) -> DemoResult:
    data, folder = output_dir / "demo-data", RunFolder(output_dir)
    if output_dir.exists() and not data.exists() and any(output_dir.iterdir()):
        raise InputError(
            "output-dir-in-use", "The folder is not empty.", "Choose another --output_dir.", str(output_dir)
        )
    resolved = resolve_values(
        {
            "model_name_or_path": model,
            "output_dir": str(output_dir),
            "data_file_paths": [str(data / "train.jsonl")],
            "val_file_paths": [str(data / "val.jsonl")],
            "question_template": "{Question}",
            "reward_funcs": [f"{reward.__file__}:right_count"],
            "processor_kwargs": {"do_image_splitting": False},
            "freeze_vision_modules": True,
            "prompts_per_step": 6,
            "num_generations": 16,
            "per_device_train_batch_size": 96,
            "max_completion_length": 2,
            "beta": 0,
            "learning_rate": 1e-5,
            "max_steps": steps,
            "save_strategy": "no",
            "seed": seed,
        }
    )
    counting.write_rows(data, "train", TRAINING_ROWS, seed=0)
    counting.write_rows(data, "val", HELD_OUT_ROWS, seed=1)
    console.say(
        "Drew images of one to six shapes. On a CPU, encoding an image for the first time takes about two seconds."
    )
    run_training(resolved, console)
    (before, parsed_before), (after, parsed_after) = (_held_out_scores(folder, step) for step in (0, steps))
    history, report = read_history(output_dir), output_dir / "report.html"
    diagnosis = diagnose(history)
    for problem in write_report(history, diagnosis, report, ReportOptions()):
        console.report(problem)
    export = output_dir / "export"
    export_checkpoint(output_dir, export, console, ExportOptions(overwrite=True))
    scores = (before, after, parsed_before, parsed_after, HELD_OUT_ROWS)
    return DemoResult(*scores, str(output_dir), diagnosis.verdict, diagnosis.summary, str(report), str(export))


def _held_out_scores(folder: RunFolder, step: int) -> tuple[float, float]:
    lines = folder.rollout_file(step, held_out=True).read_bytes().splitlines()
    replies = [json.loads(line)["completions"][0] for line in lines]
    accuracy = fmean(reply["score"]["total"] for reply in replies)
    return accuracy, fmean(reward.stated_count(reply["text"]) is not None for reply in replies)


# The generated data set: how many shapes are in the image?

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
