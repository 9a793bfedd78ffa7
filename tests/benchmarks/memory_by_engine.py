"""Peak memory of a rank against the preflight's forecast, on the real SmolVLM-256M.

python tests/benchmarks/memory_by_engine.py [ENGINE ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support.engines import ENGINES
from tests.support.network import isolated
from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import PROGRAM, REWARDS, flags

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run(*words):
    done = subprocess.run(isolated([*PROGRAM, *words, "--json"]), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def main(engines):
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        images = [picture(folder / f"{number}.png", number, (512, 512)).name for number in range(4)]
        rows = write_jsonl(
            folder / "rows.jsonl", [row("Describe it.", image=image) for image in images] + [row()] * 2
        )
        for engine in engines:
            words = flags(
                **ENGINES[engine],
                model_name_or_path=MODEL,
                data_file_paths=rows,
                output_dir=folder / engine,
                processor_kwargs={"do_image_splitting": False},
                reward_funcs=f"{REWARDS}:spread",
                question_template="{Question}",
                prompts_per_step=2,
                max_completion_length=16,
                min_completion_length=16,
                max_steps=3,
                nproc_per_node=2,
                use_cpu=True,
            )
            forecast = run("check", *words)["memory"]["host_gb"]
            run("train", *words)
            steps = read_jsonl(folder / engine / "metrics.jsonl")
            norms = ", ".join(f"{step['grad_norm']:.4f}" for step in steps)
            peak = steps[-1]["memory/host_peak_gb"]
            print(
                f"{engine}: forecast {forecast:.1f} GB, measured {peak:.1f} GB; gradient norms {norms}", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["fsdp", "zero3"])
