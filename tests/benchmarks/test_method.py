"""The benchmark's counting and its plumbing. Nothing here is timed."""

import importlib.util
import json
import math
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from vlm_grpo.models import masks as causal

from tests.benchmarks import against_trl, floor
from tests.benchmarks.sides import JobFailed, in_own_process
from tests.benchmarks.workloads import WORKLOADS, prepare, random_qwen
from tests.support.running import ROOT, Parts


def test_workload_g_has_the_size_of_qwen2_5_vl_3b():
    assert floor._sizes(random_qwen("3B")[0])[1] == 3_754_622_976


def test_workload_g_has_pictures_of_many_sizes_and_steps_of_like_work():
    workload, processor = WORKLOADS["G"], random_qwen("tiny")[1].image_processor
    sizes = [workload.picture_size(index) for index in range(6 * workload.prompts)]
    patches = [processor.get_number_of_image_patches(height, width, {}) for width, height in sizes]
    assert len(set(sizes)) == 24 and len(set(patches)) >= 20 and max(patches) > 2.5 * min(patches)
    areas = [sum(map(math.prod, sizes[start : start + 4])) / 4 for start in range(0, 24, 4)]
    assert areas == pytest.approx([math.prod(workload.picture)] * 6, rel=0.06)


def test_the_floor_counts_the_products_that_a_step_makes(tmp_path, monkeypatch):
    workload = replace(WORKLOADS["g"], frozen=True, prompts=3)
    prepare(workload, tmp_path, steps=1)
    lengths = {"min_completion_length": workload.tokens, "max_completion_length": workload.tokens}
    values = {"num_generations": workload.group, "freeze_vision_modules": True, "replay_decoding": False}
    parts = Parts(tmp_path / "model", tmp_path / "rows.jsonl", **lengths, **values)
    counted = floor.count(workload, tmp_path)
    assert counted["prompt_tokens"] == fmean(map(len, parts.prompts)) and counted["prompt_lengths"] == 3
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


@pytest.mark.parametrize("steps_taken", [0, 2])
def test_a_baseline_that_fails_leaves_our_figures_and_the_steps_it_took(monkeypatch, capsys, steps_taken):
    def steps(count, seconds):
        rates = [{"operations": 1, "bytes": 1}] * count
        fields = {"peak_gb": 1, "setup": {}, "sampler_gap": 0, "rates": rates}
        return {"seconds": [seconds] * count, "phases": [{"step": seconds}] * count, **fields}

    def run_job(job, *_, **__):
        if job == "plain":
            raise JobFailed("plain was stopped", steps(steps_taken, 6) if steps_taken else None)
        return {"operations": 1, "bytes": 1} if job == "ready" else steps(4, 2)

    monkeypatch.setattr(against_trl, "in_own_process", run_job)
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.setattr(sys, "argv", ["against_trl.py", "g"])
    assert against_trl.main() == 1
    result = json.loads(capsys.readouterr().out)
    assert result["failures"] == ["plain was stopped"] and result["ours"]["median_seconds"] == 2
    assert result.get("speedup_over_plain") == (3 if steps_taken else None) and "speedup" not in result


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs the benchmark extra")
def test_trl_takes_steps_on_pictures_of_many_sizes(tmp_path):
    workload = replace(WORKLOADS["g"], prompts=2, group=2)
    prepare(workload, tmp_path, steps=2)
    assert len(in_own_process("trl", workload, tmp_path, steps=2, options={})["seconds"]) == 2


@pytest.mark.slow
def test_the_gpu_workload_runs_in_miniature():
    script = ROOT / "tests/benchmarks/against_trl.py"
    done = subprocess.run([sys.executable, script, "g", "--steps=2", "--without_trl"], stdout=subprocess.PIPE)
    assert done.returncode == 0
    result = json.loads(done.stdout)
    assert len(result["ours"]["seconds"]) == 4 and result["ours"]["sampler_gap"] < 1e-4
    assert result["floor"]["seconds"] > 0 and {"sample", "reference", "update"} < result["ours"]["phases"].keys()
