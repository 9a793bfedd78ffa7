"""All engines write and read the same checkpoint format."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import ENGINES, assert_same_run
from tests.support.exports import logits
from tests.support.running import optimizer_state_of, succeed, weights_of

pytestmark = pytest.mark.slow


def rewound(run, folder, step):
    """A copy of the run as it was when it had saved that step."""
    shutil.copytree(run / f"checkpoint-{step}", folder / f"checkpoint-{step}")
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:step]))
    (folder / "run.json").write_text('{"format_version": 1, "finished": false}')
    return folder


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_resuming_on_two_ranks_and_then_on_one_equals_the_uninterrupted_run(ranks, job, alone, engine, tmp_path):
    changes = {"save_steps": 1, "num_iterations": 2, "sync_ref_model": True, "ref_model_sync_steps": 1}
    expected = alone(**changes)
    folder = rewound(expected, tmp_path, 1)  # in the middle of a rollout
    result = ranks.succeed("train", **job | changes | ENGINES[engine] | {"max_steps": 2}, output_dir=folder)
    assert "Resuming from" in result.stderr
    torch.testing.assert_close(
        *(optimizer_state_of(one / "checkpoint-2") for one in (folder, expected)), rtol=1e-3, atol=1e-6
    )
    succeed("train", **job | changes, output_dir=folder, resume_from_checkpoint=True)
    assert_same_run(folder, expected)


@pytest.mark.parametrize("engine", ["fsdp", "zero3", "zero2"])
@pytest.mark.parametrize("lora", [False, True])
def test_bf16_keeps_its_masters_across_a_resume(ranks, job, alone, engine, lora, tmp_path):
    """With a learning rate of 0 no weight may change, so the test detects any rounding inside the engine."""
    changes = {"bf16": True, "use_peft": lora, "max_steps": 1, "beta": 0}
    start = alone(**changes)
    values = job | changes | ENGINES[engine] | {"max_steps": 2, "learning_rate": 0}
    ranks.succeed("train", **values, output_dir=rewound(start, tmp_path, 1))
    before, after = optimizer_state_of(start / "checkpoint-1"), optimizer_state_of(tmp_path / "checkpoint-2")
    assert before.keys() == after.keys() and lora != any(key.startswith("master/") for key in after)
    assert all(before[key].equal(after[key]) for key in after if key.startswith("master/"))
    torch.testing.assert_close(weights_of(tmp_path), weights_of(start), rtol=0, atol=0)
    if lora:
        adapters = (load_file(one / "adapter/adapter_model.safetensors") for one in (tmp_path, start))
        torch.testing.assert_close(*adapters, rtol=0, atol=0)
    metrics = (tmp_path / "metrics.jsonl").read_text()
    assert metrics.count("\n") == 2 and "null" not in metrics


@pytest.mark.parametrize("engine", ["fsdp", "zero3", "ddp", "zero2", "zero3_offload"])
def test_an_export_of_a_sharded_run_is_the_trained_model(ranks, job, alone, engine, tmp_path):
    changes = {"use_peft": True, "lora_target_modules": "all-linear", "max_steps": 1}
    ranks.succeed("train", **job | changes | ENGINES[engine], output_dir=tmp_path / "run", hf_interval=1)
    succeed("checkpoint", "export", tmp_path / "run/checkpoint-1", output_dir=tmp_path / "export")
    for folder in ("export", "run/hf-step-1"):
        torch.testing.assert_close(weights_of(tmp_path / folder), weights_of(alone(**changes)), rtol=0, atol=1e-5)
    torch.testing.assert_close(logits(tmp_path / "export"), logits(alone(**changes)), rtol=0, atol=1e-4)


def test_a_sharded_run_that_started_from_an_adapter_resumes_with_its_frozen_reference(ranks, job, alone, tmp_path):
    """The reference is then loaded in full, while the policy stays in the checkpoint's files."""
    changes = {"model_name_or_path": alone(use_peft=True, max_steps=1) / "adapter", "freeze_vision_tower": True}
    expected = alone(**changes, save_steps=1)
    ranks.succeed("train", **job | changes, engine="fsdp", output_dir=rewound(expected, tmp_path, 1))
    assert_same_run(tmp_path, expected)
