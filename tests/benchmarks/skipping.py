"""How many sampled replies a run needs to reach a held-out accuracy, with and without skip_flat_prompts.

python -m tests.benchmarks.skipping [--learnable N] [--seeds N ...]

A tiny model names the colour of a noisy image. references/performance.md has the method and the figures.
"""

import argparse
import itertools
import json
import string
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.rows import read_jsonl, row, write_jsonl
from tests.support.running import succeed
from tests.support.tiny_models import save_tiny_model

COLOURS = dict(zip(string.ascii_lowercase[:20], itertools.product((30, 125, 220), repeat=3), strict=False))
WRONG = "0123456789uvwxyz+-*/"  # each colour has its own wrong answer
HARD = 4  # colours whose right answer the model never samples
PROMPTS, GROUP, STEPS = 8, 8, 300
COMMON = {"question_template": "{Question}", "reward_funcs": "all_match", "freeze_vision_modules": True}
COMMON |= {"use_cpu": True, "save_strategy": "no"}


def write_rows(path, colours_and_labels, generator):
    rows = []
    for number, (colour, label) in enumerate(colours_and_labels):
        pixels = generator.normal(COLOURS[colour], 10, (32, 32, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(image := path.with_suffix(f".{number}.png"))
        rows.append(row("?", label, image=image.name))
    return write_jsonl(path, rows)


def starting_model(folder, learnable, generator, seed):
    """It is always right on an easy colour, right one time in six on a learnable one, and never on a hard one."""
    taught = []
    for place, name in enumerate(generator.permutation(list(COLOURS)).tolist()):
        right = 0 if place < HARD else 1 if place < HARD + learnable else 6
        taught += [(name, name)] * right + [(name, WRONG[place])] * (6 - right)
    (folder / "model").mkdir()
    model = save_tiny_model("qwen2_5_vl", folder / "model", seed)
    values = {"prompts_per_step": 30, "learning_rate": 5e-3, "max_steps": 160, "seed": seed}
    # The same image has both answers, so that the model cannot tell them apart by the noise.
    rows = read_jsonl(write_rows(folder / "taught.jsonl", taught, generator))
    rows = [one | {"image": rows[number - number % 6]["image"]} for number, one in enumerate(rows)]
    values |= {"data_file_paths": write_jsonl(folder / "taught.jsonl", rows)}
    succeed("cold-start", model_name_or_path=model, output_dir=folder / "start", **COMMON, **values)
    return folder / "start"


def compare(folder, learnable, seed):
    """The target is nine tenths of the gain of the run that skips nothing, so that one row does not decide it."""
    generator, right = np.random.default_rng(seed), [(name, name) for name in COLOURS]
    values = {"model_name_or_path": starting_model(folder, learnable, generator, seed), "seed": seed}
    values |= {"data_file_paths": write_rows(folder / "train.jsonl", right * 2, generator)}
    values |= {"val_file_paths": write_rows(folder / "val.jsonl", right * 3, generator), "eval_steps": 5}
    values |= {"prompts_per_step": PROMPTS, "num_generations": GROUP, "max_completion_length": 1, "beta": 0}
    values |= {"max_steps": STEPS, "learning_rate": 2e-5, "lr_scheduler_type": "constant"}
    curves = {}
    for name, skips in {"plain": False, "skipping": True}.items():
        succeed("train", skip_flat_prompts=skips, output_dir=folder / name, **COMMON, **values)
        curves[name] = {one["step"]: one["accuracy"] for one in read_jsonl(folder / name / "validation.jsonl")}
    first = curves["plain"][0]
    target = first + 0.9 * (max(curves["plain"].values()) - first)
    result = {"seed": seed, "first_accuracy": first, "target": target}
    for name, curve in curves.items():
        step = next((step for step, accuracy in curve.items() if accuracy >= target), None)
        result[name] = {"replies_to_target": step and step * PROMPTS * GROUP, "last_accuracy": curve[STEPS]}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--learnable", type=int, default=4, help="how many of the 20 colours")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(compare(Path(folder), arguments.learnable, seed)), flush=True)


if __name__ == "__main__":
    main()
