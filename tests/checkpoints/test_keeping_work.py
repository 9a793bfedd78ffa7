"""Timed checkpoints, checksums, and deleting only what a run wrote."""

import hashlib
import json
import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
from vlm_grpo.training.checkpoints import weights
from vlm_grpo.training.trainer import Trainer

from tests.support.rows import read_jsonl
from tests.support.running import command, metrics_of, succeed


def names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def after_each_step(monkeypatch, action):
    original = Trainer._after_step

    def after_step(self):
        original(self)
        action(self.progress.step)

    monkeypatch.setattr(Trainer, "_after_step", after_step)


def test_one_timed_checkpoint_is_kept_and_it_never_prunes_a_regular_one(run, monkeypatch):
    seen = []
    after_each_step(monkeypatch, lambda _: seen.append([name[-1] for name in names(run["output_dir"])]))
    succeed("train", **run | {"max_steps": 6}, save_steps=3, save_minutes=1e-9, save_total_limit=1)
    assert seen == [["1"], ["2"], ["3"], ["3", "4"], ["3", "5"], ["6"]]


def test_a_timed_checkpoint_is_removed_first_when_the_disk_is_nearly_full(run, monkeypatch):
    seen, save_policy = [], weights.save_policy
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(
        weights, "save_policy", lambda *a: (seen.extend(names(run["output_dir"])), save_policy(*a))
    )
    result = succeed("train", **run | {"max_steps": 3}, save_minutes=1e-9)
    assert not seen and names(run["output_dir"]) == ["checkpoint-3"] and "disk-nearly-full" in result.codes()


def test_checkpoints_are_saved_on_a_file_system_that_refuses_chmod(run, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(Path, "chmod", refuse)
    succeed("train", **run)
    assert names(run["output_dir"]) == ["checkpoint-2"]


def test_save_minutes_saves_nothing_when_checkpoints_are_off(run):
    result = succeed("train", **run, save_strategy="no", save_minutes=1e-9)
    assert not names(run["output_dir"]) and "save_minutes" in result.stderr


def test_a_save_that_fails_says_how_many_steps_are_lost(run, monkeypatch):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    after_each_step(monkeypatch, lambda step: step == 2 and monkeypatch.setattr(weights, "save_policy", fill_disk))
    result = command("train", **run | {"max_steps": 4}, save_steps=2)
    assert result.error["code"] == "save-failed"
    assert "2 finished steps are lost, and the next launch starts from checkpoint-2" in result.stderr


@pytest.mark.parametrize("file", ["model.safetensors", "training/optimizer.safetensors"])
@pytest.mark.slow
def test_every_command_detects_a_partly_zeroed_checkpoint_file(run, tmp_path, file):
    succeed("train", **run, save_steps=1)
    checkpoint = run["output_dir"] / "checkpoint-2"
    content = bytearray((checkpoint / file).read_bytes())
    stored = json.loads((checkpoint / "checkpoint.json").read_text())["checksums"]
    assert stored[file] == hashlib.sha256(content).hexdigest()
    third = len(content) // 3
    content[-third:] = bytes(third)
    (checkpoint / file).write_bytes(content)

    inspected = command("checkpoint", "inspect", checkpoint).json
    assert not inspected["resumable"] and inspected["complete"] == (file != "model.safetensors")
    assert (
        command("checkpoint", "export", checkpoint, output_dir=tmp_path / "out").json["ok"]
        == inspected["complete"]
    )
    named = command("train", **run | {"max_steps": 3}, resume_from_checkpoint=checkpoint)
    assert named.error["code"] == "checkpoint-incomplete" and file in named.error["message"]
    assert "checkpoint-1" in succeed("train", **run, resume_from_checkpoint=True).stderr


def write_all(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"mine: {name}")


def assert_all_kept(folder, files):
    assert {f"mine: {name}".encode() for name in files} <= {
        p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


FOREIGN = ["checkpoint-900/model.safetensors", "sft_final.safetensors", "adapter/mine.py", "checkpoint-notes.txt"]


def test_overwriting_refuses_a_folder_that_is_not_a_run_folder(run):
    write_all(run["output_dir"], FOREIGN)
    assert command("train", **run, overwrite_output_dir=True).error["code"] == "output-dir-in-use"
    assert all((run["output_dir"] / name).exists() for name in FOREIGN)


def test_overwriting_and_pruning_keep_what_the_user_put_in_a_run(run):
    run |= {"use_peft": True, "save_steps": 1}
    succeed("train", **run)
    files = [*FOREIGN, "checkpoint-1/scores.csv", "rollouts/notes.md", "validation/mine.jsonl"]
    files += ["validation/validation.jsonl", "validation/config.json", "hf-step-1/README.md"]
    write_all(folder := run["output_dir"], files)
    succeed("train", **run, overwrite_output_dir=True)
    assert_all_kept(folder, files)
    assert len(metrics_of(run)) == 2 and (folder / "adapter/adapter_model.safetensors").exists()

    write_all(folder, ["checkpoint-2/training/notes.txt"])
    succeed("train", **run | {"max_steps": 3}, resume_from_checkpoint=True, save_total_limit=1)
    assert_all_kept(folder, [*files, "checkpoint-2/training/notes.txt"])
    assert names(folder) == ["checkpoint-3", "checkpoint-notes.txt"]
    assert not list(folder.glob("kept/checkpoint-2/**/*.safetensors"))


def test_saved_files_have_the_mode_that_the_umask_gives(run, tmp_path):
    before = os.umask(0o022)
    try:
        succeed("train", **run, use_peft=True, hf_interval=2)
        succeed("checkpoint", "export", run["output_dir"], output_dir=tmp_path / "out")
    finally:
        os.umask(before)
    files = [path for folder in (run["output_dir"], tmp_path / "out") for path in folder.rglob("*.safetensors")]
    assert len(files) > 5 and {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o644}


def test_rollouts_keep_to_their_disk_budget_over_the_whole_run(run, tmp_path):
    succeed("train", **run | {"output_dir": tmp_path / "all"})
    step_bytes = max(sum(one.stat().st_size for one in tmp_path.glob(f"all/rollouts/*0{n}.*")) for n in (1, 2))
    result = succeed("train", **run | {"max_steps": 9}, save_rollouts_gb=3 * step_bytes / 1e9)
    files = sorted(run["output_dir"].glob("rollouts/*.jsonl"))
    assert "rollouts-thinned" in result.codes() and 2 <= len(files) <= 4
    assert files[0].name == "step-000001.jsonl" and files[-1].name >= "step-000006.jsonl"


def test_a_run_can_continue_after_an_image_is_deleted(run, tmp_path, monkeypatch):
    data = shutil.copytree(run["data_file_paths"].parent, tmp_path / "data")
    run |= {"data_file_paths": data / "rows.jsonl", "max_steps": 7, "beta": 0}
    after_each_step(monkeypatch, lambda _: (data / "a.png").unlink(missing_ok=True))
    skipping = run | {"output_dir": tmp_path / "skipping", "skip_bad_rows": True}
    skipping["val_file_paths"] = run["data_file_paths"]
    result = succeed("train", **skipping)
    assert "image-missing" in result.codes("warning") and len(metrics_of(skipping)) == 7
    before, after = result.json["validation"]
    assert after["rows"] == before["rows"] - 1

    shutil.copy(data / "b.png", data / "a.png")
    assert command("train", **run).error["code"] == "image-missing" and names(run["output_dir"])
    assert "--resume_with_changes" in command("train", **run, skip_bad_rows=True).error["fix"]
    result = succeed("train", **run, skip_bad_rows=True, resume_with_changes=True)
    assert "Resuming from" in result.stderr and len(metrics_of(run)) == 7
    assert "resume-changed" in [finding["code"] for finding in read_jsonl(run["output_dir"] / "findings.jsonl")]
