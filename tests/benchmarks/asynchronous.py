"""Asynchronous against synchronous sampling, with the real vLLM on one core and the learner on another.

    python -m tests.benchmarks.asynchronous [speed] [learning]

It needs the environment that tests/vllm_cpu/make_env.sh makes. references/performance.md has the method.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from PIL import Image
from transformers import AutoModelForImageTextToText

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import REWARDS, flags
from tests.support.tiny_models import BUILDERS, save_tiny_model
from tests.support.vllm import free_port, wait_until_healthy, with_vllm

COMMON = {"question_template": "{Question}", "use_cpu": True, "save_strategy": "no", "beta": 0}
STEPS, WARM_UP = 20, 4


def on_core(number, *words):
    core = sorted(os.sched_getaffinity(0))[number]
    return ["taskset", "-c", str(core), sys.executable, "-m", "vlm_grpo", *map(str, words)]


@contextmanager
def training_on_a_server(model, folder):
    url, settings = f"http://127.0.0.1:{(port := free_port())}", COMMON | {"model_name_or_path": model}
    command = on_core(0, "vllm-server", "--port", port, "--", *flags(**settings))

    def train(**values):
        output = Path(tempfile.mkdtemp(dir=folder))
        words = flags(**settings | values, vllm_server_urls=url, output_dir=output)
        subprocess.run(on_core(1, "train", *words), stdout=log, stderr=log, check=True)
        return output

    with (folder / "log").open("a") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            wait_until_healthy(url, lambda: server.poll() is None)
            yield train
        finally:
            server.terminate()


def speed(folder):
    """The learner's cost is matched to the server's by the size of the model."""
    model, config = save_tiny_model("qwen3_vl", folder / "model"), BUILDERS["qwen3_vl"]("qwen3_vl")[0]
    config.text_config.intermediate_size = 16384
    AutoModelForImageTextToText.from_config(config).save_pretrained(model)
    rows = [row("Describe it.", image=picture(folder / f"{number}.png", number).name) for number in range(32)]
    values = {"data_file_paths": write_jsonl(folder / "rows.jsonl", rows), "reward_funcs": f"{REWARDS}:spread"}
    values |= {
        "num_generations": 8,
        "max_completion_length": 64,
        "min_completion_length": 64,
    }
    with training_on_a_server(model, folder) as train:
        for prompts, lag in itertools.product((4, 8), (0, 1, 2)):
            values["prompts_per_step"] = prompts
            steps = read_jsonl(train(**values, max_steps=STEPS, max_staleness=lag) / "metrics.jsonl")
            steady = steps[WARM_UP:-2]  # the last steps have nothing left to sample
            names = ("step", "sync", "sample", "update", "learner_idle", "sampler_idle")
            times = {name: round(fmean(one.get(f"time/{name}", 0) for one in steady), 2) for name in names}
            print(
                json.dumps(
                    {
                        "prompts": prompts,
                        "max_staleness": lag,
                        **times,
                        "total": round(sum(one["time/step"] for one in steps)),
                    }
                ),
                flush=True,
            )


def learning(folder):
    """The first token must be even for a red image and odd for a blue one. Ignoring the image gives 0.5."""
    for answer, colour in enumerate(("red", "blue")):
        Image.new("RGB", (64, 64), colour).save(folder / f"{answer}.png")
    rows = write_jsonl(folder / "rows.jsonl", [row("?", answer, image=f"{answer}.png") for answer in (0, 1)])
    values = {"data_file_paths": rows, "reward_funcs": f"{REWARDS}:parity", "prompts_per_step": 2, "max_steps": 80}
    values |= {"num_generations": 32, "max_completion_length": 1, "learning_rate": 1e-3}
    with training_on_a_server(save_tiny_model("qwen3_vl", folder / "model"), folder) as train:
        for seed in range(3):
            for lag in (0, 2):
                steps = read_jsonl(train(**values, seed=seed, max_staleness=lag) / "metrics.jsonl")
                rewards = [round(fmean(one["reward"] for one in steps[end - 10 : end]), 3) for end in (10, 40, 80)]
                oldest = max(one.get("staleness/max", 0) for one in steps)
                print(
                    json.dumps({"seed": seed, "max_staleness": lag, "rewards": rewards, "oldest": oldest}),
                    flush=True,
                )


def main(names):
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        sys.exit(subprocess.call(with_vllm("python", "-m", "tests.benchmarks.asynchronous", *names)))
    for one in (speed, learning):
        with tempfile.TemporaryDirectory() as folder:
            if one.__name__ in names:
                one(Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:] or ["speed", "learning"])
