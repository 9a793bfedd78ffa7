"""LoRA in bf16 on sharded weights, against one process. Both train on the same saved replies."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engines import ENGINES
from tests.support.rows import read_jsonl
from tests.support.running import optimizer_state_of

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
LORA = {"use_peft": True, "bf16": True, "gradient_checkpointing": True, "max_steps": 2}


def first_moments(folder):
    state = optimizer_state_of(folder / "checkpoint-2")
    return torch.cat([state[name].flatten() for name in sorted(state) if name.startswith("exp_avg/")])


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_two_ranks_get_the_gradients_of_one_process(ranks, job, alone, engine, tmp_path):
    changes = LORA | {"debug_train": True, "debug_rollout_dir": alone(**LORA, debug_rollout=True) / "rollouts"}
    ranks.succeed("train", **job | changes | ENGINES[engine], output_dir=tmp_path)
    expected = first_moments(alone(**changes))
    assert (first_moments(tmp_path) - expected).norm() < 0.05 * expected.norm()
    assert {one.dtype for one in load_file(tmp_path / "adapter/adapter_model.safetensors").values()} == {
        torch.float32
    }


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_sampling_on_the_shards_agrees_with_the_learner(ranks, job, engine, tmp_path):
    ranks.succeed("train", **job | LORA | ENGINES[engine], ds3_gather_for_generation=False, output_dir=tmp_path)
    assert all(step["sampler_gap"] < 0.02 for step in read_jsonl(tmp_path / "metrics.jsonl"))
