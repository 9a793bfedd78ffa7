import errno
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time

import pytest
from vlm_grpo.cli.main import main
from vlm_grpo.training.checkpoints import weights
from vlm_grpo.training.checkpoints.run_folder import RunFolder

from tests.support.rows import read_jsonl, row, write_jsonl
from tests.support.running import REWARDS, assert_same_weights, command, flags, succeed


def forked(run, before=lambda: None):
    """`vlm-grpo train` in a forked process, which does not need to import torch again."""

    def train():
        before()
        sys.exit(main(["train", *flags(**run)]))

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def die_in_second_save():
    write, calls = weights.write_safetensors, []

    def save_half_and_die(tensors, path, tick):
        checksum = write(tensors, path, tick)
        calls.append(path)
        if len(calls) == 2:
            os.truncate(path, os.path.getsize(path) // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return checksum

    weights.write_safetensors = save_half_and_die


@pytest.fixture
def run(run):
    return run | {"max_steps": 5, "save_steps": 1, "reward_funcs": f"{REWARDS}:noisy", "warmup_steps": 1}


def log_of(folder):
    rows = read_jsonl(folder / "metrics.jsonl")
    return [{k: v for k, v in metrics.items() if not k.startswith(("time/", "memory/"))} for metrics in rows]


def assert_same_as_uninterrupted(run, tmp_path):
    succeed("train", **run | {"output_dir": tmp_path / "unbroken"})
    assert_same_weights(run["output_dir"], tmp_path / "unbroken")
    assert log_of(run["output_dir"]) == log_of(tmp_path / "unbroken")


def names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
@pytest.mark.parametrize("values", [{}, {"freeze_vision_modules": True}, {"use_peft": True}], ids=str)
def test_a_run_killed_while_saving_resumes_to_the_same_weights(run, tiny, tmp_path, family, values):
    run |= {"model_name_or_path": tiny(family), "save_steps": 2, "save_total_limit": 1, **values}
    killed = forked(run, before=die_in_second_save)
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    assert names(run["output_dir"]) == ["checkpoint-2"] and len(log_of(run["output_dir"])) == 4
    assert "checkpoint-2" in succeed("train", **run, resume_from_checkpoint=True).stderr
    assert_same_as_uninterrupted(run, tmp_path)
    assert not list(run["output_dir"].glob(".partial*"))


@pytest.mark.parametrize(
    "values",
    [
        {"bf16": True},
        {"beta": 0},
        {"num_iterations": 2},
        {"use_peft": True, "lora_target_modules": "all-linear", "bf16": True},
        {"sync_ref_model": True, "ref_model_sync_steps": 2},
    ],
    ids=str,
)
@pytest.mark.slow
def test_going_back_to_an_earlier_checkpoint_repeats_the_run_and_loses_nothing(run, tmp_path, values):
    run |= values
    succeed("train", **run)
    succeed("train", **run, resume_from_checkpoint=run["output_dir"] / "checkpoint-3")
    assert_same_as_uninterrupted(run, tmp_path)
    aside = run["output_dir"] / "superseded/1"
    assert names(aside) == ["checkpoint-4", "checkpoint-5"] and (aside / "model.safetensors").exists()
    assert [metrics["step"] for metrics in log_of(aside)] == [4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_and_the_same_command_resumes(run, tmp_path, number):
    run |= {"max_steps": 24, "save_steps": 500, "num_iterations": 2}
    process = forked(run)
    while not (run["output_dir"] / "rollouts/step-000003.jsonl").exists():
        assert process.is_alive()
        time.sleep(0.01)
    os.kill(process.pid, number)
    process.join()
    assert process.exitcode == 128 + number  # an exception would give 1
    assert names(run["output_dir"]) == [f"checkpoint-{len(log_of(run['output_dir']))}"]
    succeed("train", **run)
    assert_same_as_uninterrupted(run, tmp_path)


def test_a_run_resumes_after_its_checkpoint_data_and_model_have_moved(run, tmp_path):
    run |= {"beta": 0}
    succeed("train", **run)
    moved = {
        "resume_from_checkpoint": shutil.copytree(run["output_dir"] / "checkpoint-2", tmp_path / "elsewhere"),
        "data_file_paths": shutil.copytree(run["data_file_paths"].parent, tmp_path / "data") / "rows.jsonl",
        "model_name_or_path": tmp_path / "gone",
        "output_dir": tmp_path / "second",
        "save_steps": 7,
    }
    succeed("train", **run | moved)
    assert_same_weights(tmp_path / "second", run["output_dir"])


@pytest.mark.slow
def test_resuming_with_different_settings_rows_or_weights_is_refused(run, tiny, tmp_path):
    succeed("train", **run)
    before = snapshot(run["output_dir"])
    changes = {
        "num_generations was 4": {"num_generations": 2},
        "rows differ": {"data_file_paths": write_jsonl(tmp_path / "other.jsonl", [row()] * 6)},
        "other weights": {"model_name_or_path": tiny("qwen2_5_vl", seed=1)},
    }
    for expected, change in changes.items():
        result = command("train", **run | {"max_steps": 6, "resume_from_checkpoint": True} | change)
        assert (result.status, result.error["code"]) == (2, "resume-mismatch") and expected in result.error[
            "message"
        ]
    assert snapshot(run["output_dir"]) == before


def test_a_finished_run_changes_only_when_asked(run):
    succeed("train", **run, resume_from_checkpoint=True)  # with no checkpoint, this starts a new run
    folder = run["output_dir"]
    (folder / "notes.txt").write_text("mine")
    before = snapshot(folder)
    assert command("train", **run).error["code"] == "output-dir-in-use"
    assert "already-finished" in succeed("train", **run, resume_from_checkpoint=True).codes()
    assert command("train", **run | {"model_name_or_path": folder}, overwrite_output_dir=True).status == 2
    assert command("train", **run | {"data_file_paths": "none.jsonl"}, overwrite_output_dir=True).status == 2
    assert snapshot(folder) == before

    succeed("train", **run | {"max_steps": 6}, resume_from_checkpoint=True)
    assert len(log_of(folder)) == 6
    succeed("train", **run | {"max_steps": 1}, overwrite_output_dir=True)
    assert len(log_of(folder)) == 1 and names(folder) == ["checkpoint-1"]
    assert (folder / "notes.txt").read_text() == "mine"


def test_other_peoples_folders_and_busy_ones_are_left_alone(run, tmp_path):
    model = shutil.copytree(run["model_name_or_path"], tmp_path / "model")
    before = snapshot(model)
    assert command("train", **run | {"output_dir": model}).error["code"] == "output-dir-in-use"
    assert snapshot(model) == before
    with RunFolder(run["output_dir"]).locked():
        assert "Another run" in command("train", **run).error["message"]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_skipped_with_a_warning(run, tmp_path):
    succeed("train", **run)
    (run["output_dir"] / "checkpoint-5/model.safetensors").write_bytes(b"cut")
    result = succeed("train", **run, resume_from_checkpoint=True)
    assert "checkpoint-incomplete" in result.codes("warning") and "checkpoint-4" in result.stderr
    assert_same_as_uninterrupted(run, tmp_path)


@pytest.mark.slow
def test_a_full_disk_loses_no_earlier_checkpoint(run, monkeypatch, tmp_path):
    write = weights.write_safetensors

    def save_until_full(tensors, path, tick):
        if names(run["output_dir"]):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(tensors, path, tick)

    with monkeypatch.context() as patch:
        patch.setattr(weights, "write_safetensors", save_until_full)
        result = command("train", **run, save_total_limit=1)
    assert (result.status, result.error["code"], names(run["output_dir"])) == (1, "save-failed", ["checkpoint-1"])
    succeed("train", **run, save_total_limit=2)
    assert names(run["output_dir"]) == ["checkpoint-4", "checkpoint-5"]
    assert_same_as_uninterrupted(run, tmp_path)


def test_save_only_model_warns_at_launch_and_refuses_to_resume(run):
    assert "cannot-resume" in succeed("train", **run, save_only_model=True).codes("warning")
    assert command("train", **run | {"max_steps": 6}, resume_from_checkpoint=True).error["code"] == "cannot-resume"


def test_a_folder_of_a_later_format_is_not_touched(run):
    run["output_dir"].mkdir()
    (run["output_dir"] / "run.json").write_text(json.dumps({"format_version": 99}))
    assert command("train", **run, overwrite_output_dir=True).error["code"] == "format-too-new"
