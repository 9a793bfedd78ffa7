"""Draw the data, train, compare held-out accuracy before and after, judge the run, and export it."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.resolve import resolve_values
from vlm_grpo.demo import counting, reward
from vlm_grpo.diagnostics.sources import read_history
from vlm_grpo.diagnostics.verdict import diagnose
from vlm_grpo.export.exporter import ExportOptions, export_checkpoint
from vlm_grpo.findings import InputError
from vlm_grpo.report.page import ReportOptions, write_report
from vlm_grpo.session import run_training
from vlm_grpo.tracking.console import Console

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEPS = 24
TRAINING_ROWS = 36
HELD_OUT_ROWS = 36


@dataclass(frozen=True)
class DemoResult:
    before: float
    after: float
    # The share of replies that state any count. While it stays put, the gain is not one of format.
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
    console.say("Drew pictures of one to six shapes. On a CPU the first look at each takes about two seconds.")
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
