"""Compares several ranks in bf16 with one process in bf16, over three updates.

All runs train on the same saved replies, because rounding would soon make them sample different replies. The
learning rate is about the bf16 spacing of a typical weight, so the updates accumulate correctly only in the fp32
master weights.
"""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support.engines import ENGINES
from tests.support.rows import read_jsonl
from tests.support.running import exhaustive, optimizer_state_of

pytestmark = pytest.mark.slow

# Relative distances. references/testing-cuda.md has the measured values, with and without a fault.
TOLERANCES = {"update": 0.05, "first moment": 0.05, "grad_norm": 0.02, "kl": 0.1}


def bf16_weights(folder):
    return dict(AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16).named_parameters())


def optimizer_state(folder, kind):
    tensors = optimizer_state_of(folder / "checkpoint-3")
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{kind}/")}


def outcome_of(folder, start):
    masters, moments = optimizer_state(folder, "master"), optimizer_state(folder, "exp_avg")
    steps = read_jsonl(folder / "metrics.jsonl")
    return {
        "update": torch.cat([(masters[name] - weight.detach()).flatten() for name, weight in start.items()]),
        "first moment": torch.cat([moments[name].flatten() for name in start]),
        "grad_norm": torch.tensor([step["grad_norm"] for step in steps]),
        # The KL is above 0 only if the updated master weights were copied to the bf16 weights.
        "kl": torch.tensor([step["kl"] for step in steps]),
    }


@pytest.fixture
def distances(ranks, job, alone, tmp_path, request):
    """distances(engine) trains on two ranks in tmp_path, and returns the distances from the one-process run."""
    changes = {"bf16": True, "learning_rate": 1e-4} | getattr(request, "param", {})
    changes |= {"debug_train": True, "debug_rollout_dir": alone(**changes, debug_rollout=True) / "rollouts"}
    start = bf16_weights(job["model_name_or_path"])
    expected = outcome_of(alone(**changes), start)

    def measure(engine, **options):
        result = ranks.succeed("train", **job | changes | ENGINES[engine], output_dir=tmp_path, **options)
        assert f"Engine: {engine} on 2 ranks" in result.stderr and "in bfloat16" in result.stderr
        found = outcome_of(tmp_path, start)
        return {name: float((found[name] - value).norm() / value.norm()) for name, value in expected.items()}

    return measure


def beyond_tolerance(distances):
    return {name: distance for name, distance in distances.items() if not distance < TOLERANCES[name]}


@pytest.mark.parametrize("engine", ["fsdp", "zero3", *exhaustive("ddp", "zero2")])
def test_two_ranks_make_the_updates_of_one_process(distances, engine, tmp_path):
    assert beyond_tolerance(distances(engine)) == {}
    rounded = {name: master.bfloat16() for name, master in optimizer_state(tmp_path, "master").items()}
    torch.testing.assert_close(bf16_weights(tmp_path), rounded, rtol=0, atol=0)


@pytest.mark.parametrize("distances", [{"fp32_lm_head": True}], indirect=True, ids=["fp32_lm_head"])
@pytest.mark.parametrize("engine", ["zero3", *exhaustive("fsdp")])
def test_cudas_fp32_head_on_a_sharded_tied_weight(distances, engine):
    assert beyond_tolerance(distances(engine, fault=["widening_head_on_the_cpu"])) == {}


@pytest.mark.exhaustive
def test_two_ranks_on_the_pretend_device_make_the_updates_of_one_process(distances):
    assert beyond_tolerance(distances("fsdp", pretend_cuda=True)) == {}


@pytest.mark.parametrize(
    "fault",
    [["masters_in_bf16"], *exhaustive(["gradients_not_summed"], ["masters_not_updated", 1])],
    ids=lambda fault: fault[0],
)
def test_an_injected_fault_exceeds_the_tolerance(distances, fault):
    assert "update" in beyond_tolerance(distances("fsdp", fault=fault))
