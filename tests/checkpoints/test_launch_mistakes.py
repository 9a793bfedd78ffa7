"""Relaunches that could lose work, or continue with a different model or different data."""

import signal

import pytest
import torch
from vlm_grpo.training.validation import Validator

from tests.support.rows import read_jsonl
from tests.support.running import command, metrics_of, succeed


def test_a_saved_config_does_not_overwrite_its_own_run(run):
    succeed("train", **run, overwrite_output_dir=True)
    assert command("train", config=run["output_dir"] / "config.yaml").error["code"] == "output-dir-in-use"


def test_without_a_reference_another_model_is_still_noticed(run, tiny):
    succeed("train", **run, beta=0)
    run |= {"model_name_or_path": tiny("idefics3"), "max_steps": 3}
    assert command("train", **run, beta=0, resume_from_checkpoint=True).error["code"] == "resume-mismatch"


def test_resuming_with_a_different_chat_template_is_refused(run, tmp_path):
    succeed("train", **run)
    (tmp_path / "t.jinja").write_text("Hello " + (run["output_dir"] / "chat_template.jinja").read_text())
    result = command(
        "train", **run | {"max_steps": 3}, chat_template=tmp_path / "t.jinja", resume_from_checkpoint=True
    )
    assert result.error["code"] == "resume-mismatch"


@pytest.mark.parametrize("cause", ["signal", "memory"])
@pytest.mark.slow
def test_a_run_stopped_during_validation_validates_and_exports_on_resume(run, mixed, monkeypatch, cause):
    run |= {"val_file_paths": mixed, "eval_steps": 1, "hf_interval": 2, "max_steps": 3}
    evaluate = Validator.evaluate

    def stop_at_2(self, step):
        if step == 2 and cause == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        return evaluate(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Validator, "evaluate", stop_at_2)
        assert command("train", **run).error["code"] == {"signal": "interrupted", "memory": "out-of-memory"}[cause]
    assert "checkpoint-2" in succeed("train", **run).stderr
    assert [m["step"] for m in read_jsonl(run["output_dir"] / "validation.jsonl")] == [0, 1, 2, 3]
    assert (run["output_dir"] / "hf-step-2").exists()


def test_val_only_leaves_a_runs_records_alone(run, mixed):
    succeed("train", **run, val_file_paths=mixed)
    before = {path: path.read_bytes() for path in run["output_dir"].rglob("*.jsonl")}
    succeed("train", **run, val_file_paths=mixed, val_only=True, val_max_rows=1)
    assert {path: path.read_bytes() for path in before} == before
    assert len(read_jsonl(run["output_dir"] / "val_only-1.jsonl")) == 1


def test_a_finished_run_does_not_resume_from_a_checkpoint_older_than_its_model(run):
    succeed("train", **run | {"max_steps": 1})
    succeed("train", **run, resume_from_checkpoint=True, save_strategy="no")
    assert "finished at step 2" in command("train", **run | {"max_steps": 3}, resume_from_checkpoint=True).stderr


def test_debug_train_uses_every_saved_rollout_but_none_from_an_overwritten_run(run, tmp_path):
    run |= {"debug_rollout_dir": tmp_path / "saved"}
    succeed("train", **run | {"max_steps": 3}, debug_rollout=True)
    succeed("train", **run, debug_rollout=True, overwrite_output_dir=True)
    saved = [metrics["reward"] for metrics in metrics_of(run)]
    run |= {"output_dir": tmp_path / "replayed", "max_steps": 9, "debug_train": True}
    assert "sampler-gap" in succeed("train", **run, num_iterations=2, temperature=0.5).codes()
    assert [metrics["reward"] for metrics in metrics_of(run)] == [saved[0], saved[0], saved[1], saved[1]]
