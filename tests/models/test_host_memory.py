"""The optimizations of host memory do not change any result."""

import shutil

import pytest
import torch
from vlm_grpo.models.cpu import host_heap
from vlm_grpo.training import model_setup

from tests.support.plain_forward import load_unmodified
from tests.support.running import Parts, assert_same_weights, succeed


def rounded_to_bf16(folder, target):
    shutil.copytree(folder, target)
    load_unmodified(folder).bfloat16().save_pretrained(target)
    return target


def reference_dtypes(parts):
    return {weight.dtype for weight in parts.learner.reference.model.parameters()}


@pytest.mark.parametrize(
    "family", ["idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "glm4v", "internvl"]
)
def test_a_reference_stored_in_bf16_gives_the_very_same_logprobs(tiny, mixed, tmp_path, monkeypatch, family):
    folder = rounded_to_bf16(tiny(family), tmp_path / "model")
    narrow = Parts(folder, mixed)
    monkeypatch.setattr(model_setup, "store_in_bf16", lambda *_: None)
    wide = Parts(folder, mixed)
    assert torch.bfloat16 in reference_dtypes(narrow) - reference_dtypes(wide)
    groups = wide.sample([0, 2])
    assert narrow.learner.logprobs(narrow.learner.reference, groups) == wide.learner.logprobs(
        wide.learner.reference, groups
    )


def test_a_reference_that_would_lose_precision_or_will_be_updated_stays_in_fp32(tiny, mixed, tmp_path):
    assert reference_dtypes(Parts(tiny("idefics3"), mixed)) == {torch.float32}
    moving = Parts(rounded_to_bf16(tiny("idefics3"), tmp_path / "model"), mixed, sync_ref_model=True)
    assert reference_dtypes(moving) == {torch.float32}


def test_keeping_freed_memory_does_not_change_the_weights(run, tmp_path, monkeypatch):
    run |= {"max_steps": 3, "per_device_train_batch_size": 2}
    succeed("train", **run | {"output_dir": tmp_path / "plain"})
    moved, move = [], host_heap._move_gradient
    monkeypatch.setattr(host_heap, "MIN_PARAMETERS", 0)
    monkeypatch.setattr(host_heap, "_move_gradient", lambda *pair: moved.append(move(*pair)))
    succeed("train", **run)
    assert_same_weights(run["output_dir"], tmp_path / "plain")
    assert moved or host_heap.platform.libc_ver()[0] != "glibc"
