import pytest
import torch

from tests.support.rows import read_jsonl
from tests.support.running import weights_of

ENGINES = {
    "ddp": {},
    "fsdp": {"engine": "fsdp"},
    "zero2": {"deepspeed": "zero2"},
    "zero3": {"deepspeed": "zero3"},
    "zero3_offload": {"deepspeed": "zero3_offload"},
}


def assert_same_run(folder, expected, gap=1e-4):
    """Step by step, and in the weights at the end."""
    ours, theirs = (read_jsonl(one / "metrics.jsonl") for one in (folder, expected))
    for step, other in zip(ours, theirs, strict=True):
        assert (step["reward"], step["completion_length"]) == (other["reward"], other["completion_length"])
        for name in other.keys() & {"grad_norm", "loss", "kl"}:
            assert step[name] == pytest.approx(other[name], rel=2e-4, abs=1e-6), (step["step"], name)
        assert step["sampler_gap"] < gap
    torch.testing.assert_close(weights_of(folder), weights_of(expected), rtol=0, atol=1e-5)
