"""The time that `train` spends on checking rows, at the first start and at the second.

python -m tests.benchmarks.second_start [--rows N]

Every row has its own image of 224 by 224 pixels. The model is tiny, but has SmolVLM's kind of processor.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from vlm_grpo.core.console import Console
from vlm_grpo.resolver.resolve import resolve
from vlm_grpo.training import build
from vlm_grpo.training.session import checked_inputs

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import flags
from tests.support.tiny_models import save_tiny_model


def checking_seconds(settings):
    """From opening the data files until the weights would be loaded."""
    start, console = time.perf_counter(), Console()
    with checked_inputs(resolve(flags(**settings)), console) as inputs:
        build._run_preflight(inputs, console)
    return round(time.perf_counter() - start, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["XDG_CACHE_HOME"] = Path(name), name
        contents = [picture(folder / "image.jpg", seed, (224, 224)).read_bytes() for seed in range(300)]
        for number in range(count):
            (folder / f"{number}.jpg").write_bytes(contents[number % len(contents)])
        rows = [row(f"<image>What is part {n}?", f"part{n}", image=f"{n}.jpg") for n in range(count)]
        (folder / "model").mkdir()
        settings = {
            "model_name_or_path": save_tiny_model("idefics3", folder / "model"),
            "output_dir": folder / "run",
        }
        settings |= {"data_file_paths": write_jsonl(folder / "rows.jsonl", rows), "use_cpu": True}
        print(
            json.dumps({"rows": count, "first": checking_seconds(settings), "second": checking_seconds(settings)})
        )


if __name__ == "__main__":
    main()
