"""Runs of a tiny model, made to go well or badly. The trainer warns of what `diagnose` later finds."""

import json
from pathlib import Path

import pytest
from PIL import Image

from tests.support.logs import diagnosed
from tests.support.rows import row, write_jsonl
from tests.support.running import REWARDS, command, succeed
from tests.test_trainer import poison

REWARD_FILE = """
import random

def tidy_format(completion_ids, **_):
    return [float(ids[0] % 4 == 0) for ids in completion_ids]

def guess(completion_ids, **_):
    return [float(random.random() < 0.3) for _ in completion_ids]
"""


@pytest.fixture
def course(run, tmp_path):
    for answer, colour in enumerate(("red", "blue")):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{answer}.png")
    rows = write_jsonl(tmp_path / "colours.jsonl", [row("?", answer, image=f"{answer}.png") for answer in (0, 1)])
    (tmp_path / "mine.py").write_text(REWARD_FILE)
    run |= {"data_file_paths": rows, "reward_funcs": f"{REWARDS}:parity", "freeze_vision_modules": True}
    run |= {"num_generations": 32, "per_device_train_batch_size": 64, "max_completion_length": 1, "beta": 0.01}
    return run | {"max_steps": 20, "learning_rate": 3e-3, "lr_scheduler_type": "constant", "save_strategy": "no"}


@pytest.mark.parametrize(
    ("values", "verdict", "code"),
    [
        ({}, "learning", None),
        ({"reward_funcs": f"{REWARDS}:constant", "max_steps": 10}, "no_signal", "no-signal"),
        ({"reward_funcs": ["{tmp}/mine.py:guess", "{tmp}/mine.py:tidy_format"]}, "format_only", "format-only"),
        ({"learning_rate": 1, "max_steps": 8}, "diverged", "kl-exploding"),
        ({"learning_rate": 1e30}, "diverged", "non-finite"),
        ({"reward_funcs": "{tmp}/mine.py:guess", "max_steps": 16}, "too_early", None),
    ],
    ids=["healthy", "no signal", "format only", "runaway", "overflow", "random reward"],
)
@pytest.mark.slow
def test_the_folder_and_the_console_log_get_the_right_verdict(course, tmp_path, values, verdict, code):
    values = json.loads(json.dumps(values).replace("{tmp}", str(tmp_path)))
    live = command("train", **course | values)
    result = succeed("diagnose", course["output_dir"])
    assert result.json["verdict"] == diagnosed(tmp_path, live.stderr).json["verdict"] == verdict, result.json
    assert (code in live.codes() and code in result.codes()) if code else live.codes() == result.codes() == []


def test_the_first_bad_step_is_named_and_its_batch_kept_and_shown(run, monkeypatch):
    poison(monkeypatch, {2, 3, 4})
    assert command("train", **run | {"max_steps": 9}, save_rollouts_steps=0, save_strategy="no").status == 1
    result = succeed("diagnose", run["output_dir"]).json
    assert result["verdict"] == "diverged" and "first bad step is 2" in result["summary"]
    assert result["findings"][0]["file"] == str(run["output_dir"] / "rollouts/step-000002.jsonl")
    assert "Step 2<" in Path(succeed("report", run["output_dir"]).json["report"]).read_text()
