"""The benchmark's counting and its plumbing. Nothing here is timed."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from vlm_grpo.models import causal

from tests.benchmarks import floor
from tests.benchmarks.workloads import WORKLOADS, prepare, random_qwen
from tests.support.running import ROOT, Parts


def test_workload_g_has_the_size_of_qwen2_5_vl_3b():
    assert floor._sizes(random_qwen("3B")[0])[1] == 3_754_622_976


def test_the_floor_counts_the_products_that_a_step_makes(tmp_path, monkeypatch):
    workload = replace(WORKLOADS["g"], frozen=True, prompts=1)
    prepare(workload, tmp_path, steps=1)
    lengths = {"min_completion_length": workload.tokens, "max_completion_length": workload.tokens}
    values = {"num_generations": workload.group, "freeze_vision_modules": True, "replay_decoding": False}
    parts = Parts(tmp_path / "model", tmp_path / "rows.jsonl", **lengths, **values)
    counted = floor.count(workload, tmp_path)
    assert counted["prompt_tokens"] == len(parts.prompts[0])
    # Only this attention is counted. It also multiplies what its mask then hides, which the floor leaves out.
    monkeypatch.setattr(
        causal, "causal_lower_right", lambda rows, keys: torch.ones(rows, keys).tril(keys - rows) > 0
    )
    with (
        FlopCounterMode(display=False) as made,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        parts.gradients(parts.sample())
    products = made.get_flop_counts()["Global"]
    attention = products[torch.ops.aten.bmm] + products[torch.ops.aten.baddbmm]
    assert 0.45 * attention < counted["operations"] - (made.get_total_flops() - attention) < attention


@pytest.mark.slow
def test_the_gpu_workload_runs_in_miniature():
    script = ROOT / "tests/benchmarks/against_trl.py"
    done = subprocess.run([sys.executable, script, "g", "--steps=2", "--without_trl"], stdout=subprocess.PIPE)
    assert done.returncode == 0
    result = json.loads(done.stdout)
    assert len(result["ours"]["seconds"]) == 4 and result["ours"]["sampler_gap"] < 1e-4
    assert result["floor"]["seconds"] > 0 and {"sample", "reference", "update"} < result["ours"]["phases"].keys()
