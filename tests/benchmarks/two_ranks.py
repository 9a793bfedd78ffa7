"""What two FSDP2 ranks send and write, on the real SmolVLM-256M.

python -m tests.benchmarks.two_ranks [tokens] [saves]

`tokens` counts the bytes for each reply token, between the ranks and on disk.
`saves` times the checkpoints that the ranks write together, and those that rank 0 writes alone.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import snapshot_download

from tests.support.engines import ENGINES
from tests.support.ranks import Ranks
from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import REWARDS

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def tokens(ranks, job, folder):
    """Of the second step, because the count of the first includes the start-up."""
    length, replies, file = 256, 2 * 4, folder / "traffic.jsonl"
    job |= {"num_generations": 4, "max_completion_length": length, "min_completion_length": length}
    ranks.succeed("train", **job, max_steps=2, output_dir=folder / "run", fault=["count_traffic", str(file)])
    received = sum(one["gathered"] + one["exchanged"] for one in read_jsonl(file) if one["step"] == 2)
    written = sum(path.stat().st_size for path in folder.glob("run/rollouts/step-000002.*"))
    return {"received": round(received / length / replies, 1), "written": round(written / length / replies, 1)}


def saves(ranks, job, folder):
    job |= {"num_generations": 2, "max_completion_length": 8, "max_steps": 4, "save_steps": 2}
    results = {}
    for name, fault in (("alone", ["little_host_memory", 0]), ("together", [])):
        file, run = folder / f"{name}.jsonl", folder / name
        ranks.succeed("train", **job, output_dir=run, fault=["time_saves", str(file), *fault])
        by_rank = Counter()
        for path in filter(Path.is_file, run.glob("checkpoint-2/**/*")):
            number = re.match(r"(?:model|shard)-(\d+)", path.name)
            by_rank[int(number[1]) if number else 1] += path.stat().st_size
        results[name] = {
            "seconds_waited": [round(one["seconds"], 2) for one in read_jsonl(file)],
            "step_seconds": [round(one["time/step"], 1) for one in read_jsonl(run / "metrics.jsonl")],
            "gb": round(by_rank.total() / 1e9, 2),
            "largest_share": round(max(by_rank.values()) / by_rank.total(), 3),
        }
        shutil.rmtree(run)
    return results


def main(names):
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        images = [picture(folder / f"{number}.png", number, (512, 512)).name for number in range(8)]
        job = ENGINES["fsdp"] | {
            "model_name_or_path": MODEL,
            "data_file_paths": write_jsonl(folder / "rows.jsonl", [row("Describe it.", image=i) for i in images]),
            "processor_kwargs": {"do_image_splitting": False},
            "reward_funcs": f"{REWARDS}:spread",
            "question_template": "{Question}",
            "prompts_per_step": 2,
            "use_cpu": True,
        }
        with closing(Ranks(SimpleNamespace(mktemp=lambda _: Path(tempfile.mkdtemp(dir=folder))))) as ranks:
            for one in (tokens, saves):
                if one.__name__ in names:
                    print(json.dumps({one.__name__: one(ranks, dict(job), folder)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["tokens", "saves"])
