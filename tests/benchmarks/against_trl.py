"""Seconds a step of TRL's GRPOTrainer and of vlm-grpo on the same work, each in its own process.

    pip install -e '.[benchmark]' && python tests/benchmarks/against_trl.py A

Run it on an idle machine. references/performance.md has the method and the figures.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = (
    "Please provide the bounding box coordinate of the region this sentence describes: the white blood cell."
)
GROUP, BETA, LEARNING_RATE = 8, 0.04, 1e-6
WORKLOADS = {
    "A": {"frozen": True, "tokens": 32},
    "B": {"frozen": False, "tokens": 32},
    "C": {"frozen": True, "tokens": 256},
}


def rank_in_group(completions, **_):
    """Differs inside every group, so that neither trainer can skip an update."""
    return [float(index % GROUP) for index in range(len(completions))]


def write_rows(folder, count):
    rows = []
    for index in range(count):
        colours = np.random.default_rng(index).integers(0, 256, (12, 16, 3), dtype=np.uint8)
        Image.fromarray(colours).resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{index}.jpg")
        turns = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": "-"}]
        rows.append(json.dumps({"image": f"{index}.jpg", "conversations": turns}))
    (folder / "rows.jsonl").write_text("\n".join(rows))


def run_ours(folder, steps, frozen, tokens):
    from vlm_grpo.cli.main import main

    flags = {
        "model_name_or_path": MODEL,
        "processor_kwargs": '{"do_image_splitting": false}',
        "data_file_paths": folder / "rows.jsonl",
        "output_dir": folder / "ours",
        "question_template": "{Question}",
        "reward_funcs": f"{__file__}:rank_in_group",
        "freeze_vision_modules": frozen,
        "prompts_per_step": 1,
        "num_generations": GROUP,
        "min_completion_length": tokens,
        "max_completion_length": tokens,
        "beta": BETA,
        "learning_rate": LEARNING_RATE,
        "max_steps": steps,
        "save_strategy": "no",
        "use_cpu": True,
    }
    if main(["train", *(f"--{name}={value}" for name, value in flags.items())]):
        sys.exit("vlm-grpo failed")
    rows = [json.loads(line) for line in (folder / "ours/metrics.jsonl").read_text().splitlines()]
    phases = {name[5:]: median(row[name] for row in rows[1:]) for name in rows[0] if name.startswith("time/")}
    return {
        "seconds": [row["time/step"] for row in rows],
        "lengths": [row["completion_length"] for row in rows],
        "grad_norms": [row["grad_norm"] for row in rows],
        "phases": phases,
    }


def run_trl(folder, steps, frozen, tokens):
    import torch
    from datasets import Dataset
    from datasets import Image as ImageColumn
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.start)

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    model.model.vision_model.requires_grad_(not frozen)
    model.model.connector.requires_grad_(not frozen)
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    rows = [
        {"prompt": [{"role": "user", "content": QUESTION}], "image": str(folder / f"{i}.jpg")}
        for i in range(steps)
    ]
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=GROUP,
        num_generations=GROUP,
        max_completion_length=tokens,
        generation_kwargs={"min_new_tokens": tokens, "suppress_tokens": [model.config.image_token_id]},
        loss_type="grpo",
        beta=BETA,
        learning_rate=LEARNING_RATE,
        max_steps=steps,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model,
        rank_in_group,
        config,
        Dataset.from_list(rows).cast_column("image", ImageColumn()),
        processing_class=processor,
        callbacks=[Clock()],
    )
    assert trainer.ref_model.dtype == torch.float32
    trainer.train()
    logs = [row for row in trainer.state.log_history if "grad_norm" in row]
    return {
        "seconds": seconds,
        "lengths": [row["completions/mean_length"] for row in logs],
        "grad_norms": [row["grad_norm"] for row in logs],
    }


def compare(workload, steps):
    results = {}
    with tempfile.TemporaryDirectory() as name:
        write_rows(Path(name), steps)
        for side in ("trl", "ours"):
            command = [
                sys.executable,
                __file__,
                workload,
                f"--steps={steps}",
                f"--side={side}",
                f"--folder={name}",
            ]
            subprocess.run(command, check=True, stdout=sys.stderr)
            result = results[side] = json.loads(Path(name, f"{side}.json").read_text())
            # Both must have done the work that the comparison assumes.
            assert set(result.pop("lengths")) == {WORKLOADS[workload]["tokens"]}
            assert min(result.pop("grad_norms")) > 0
            result["median_seconds"] = median(result["seconds"][1:])
    speedup = results["trl"]["median_seconds"] / results["ours"]["median_seconds"]
    versions = {package: version(package) for package in ("trl", "transformers", "torch")}
    print(json.dumps({"workload": workload, "speedup": speedup, **results, "versions": versions}, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up, and is not counted")
    parser.add_argument("--side", choices=("trl", "ours"), help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.side:
        compare(arguments.workload, arguments.steps)
        return
    run = {"trl": run_trl, "ours": run_ours}[arguments.side]
    result = run(arguments.folder, arguments.steps, **WORKLOADS[arguments.workload])
    result["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    (arguments.folder / f"{arguments.side}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
