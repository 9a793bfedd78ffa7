"""Files that one release stored must open in every later release.

Each folder in stored/ was written by the first release of its format, with a model of width 8, and is never
rewritten. Only the first of the run's three checkpoints is kept. Two FSDP2 ranks wrote format 2.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.rows import read_jsonl, write_jsonl
from tests.support.running import command, succeed, weights_of

STORED = Path(__file__).parent / "stored"
IN_ONE_PROCESS = {"config": "run/config.yaml", "nproc_per_node": 1, "engine": "ddp"}


@pytest.fixture(autouse=True, params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_a_checkpoint_within_a_rollout_resumes_to_the_same_run():
    succeed("train", **IN_ONE_PROCESS, resume_from_checkpoint="run/checkpoint-1", output_dir="resumed")
    ours, theirs = read_jsonl(Path("resumed/metrics.jsonl")), read_jsonl(Path("run/metrics.jsonl"))[1:]
    for name in ("step", "reward", "grad_norm"):
        assert [row[name] for row in ours] == pytest.approx([row[name] for row in theirs], rel=1e-4)
    assert theirs[0].keys() <= ours[0].keys()
    torch.testing.assert_close(weights_of("resumed"), weights_of("run"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("added", [b"", b"\n\r\n"], ids=["unchanged", "with blank lines"])
def test_stored_rollouts_can_be_trained_on(added):
    with open("run/rollouts/step-000001.jsonl", "ab") as file:
        file.write(added)
    replay = {"debug_train": True, "debug_rollout_dir": "run/rollouts", "num_iterations": 1, "max_steps": 2}
    succeed("train", **IN_ONE_PROCESS, model_name_or_path="run", output_dir="replayed", **replay)
    rewards = [[row["reward"] for row in read_jsonl(Path(run, "metrics.jsonl"))] for run in ("replayed", "run")]
    assert rewards[0] == pytest.approx(rewards[1][::2])


def test_diagnose_report_and_export_read_a_stored_run():
    assert succeed("diagnose", "run").json["verdict"] == "too_early"
    succeed("report", "run")
    succeed("checkpoint", "export", "run/checkpoint-1", output_dir="export")
    torch.testing.assert_close(weights_of("export"), weights_of("run/checkpoint-1"), rtol=0, atol=0)


def test_rows_that_name_an_environment_resume_as_single_turns(run, tmp_path):
    chat = {"prompt": [{"role": "user", "content": "2 + 2?"}], "reward_spec": {"ground_truth": "4"}}
    rows = write_jsonl(tmp_path / "skyrl.jsonl", [chat | {"env_class": "geometry3k"}] * 2)
    run |= {"data_file_paths": rows, "question_template": None}
    succeed("train", **run | {"max_steps": 1}, env="none")
    manifest = run["output_dir"] / "checkpoint-1/checkpoint.json"
    stored = json.loads(manifest.read_text())
    del stored["settings"]["env"]  # as the first release wrote it
    manifest.write_text(json.dumps(stored))
    for steps in (2, 3):
        succeed("train", **run | {"max_steps": steps}, resume_from_checkpoint=True)
    assert "env" not in read_jsonl(run["output_dir"] / "rollouts/step-000003.jsonl")[0]


@pytest.mark.parametrize("stored", [STORED / "format_2"], indirect=True)
def test_a_missing_file_of_per_token_values_is_named():
    Path("run/rollouts/step-000001.rank-1.safetensors").unlink()
    replay = {"debug_train": True, "debug_rollout_dir": "run/rollouts", "num_iterations": 1, "max_steps": 1}
    error = command("train", **IN_ONE_PROCESS, model_name_or_path="run", output_dir="replayed", **replay).error
    assert error["code"] == "rollout-mismatch" and "step-000001.rank-1.safetensors" in error["message"]
