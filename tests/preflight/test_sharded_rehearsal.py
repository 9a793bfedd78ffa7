"""`check --rehearse` shards the model over the ranks in the same way as the run."""

import json
import subprocess

import pytest
from vlm_grpo.training.memory import estimate

from tests.support.network import isolated
from tests.support.running import PROGRAM, command, exhaustive, flags, succeed

ENGINES = {
    "fsdp": {"engine": "fsdp"},
    "zero3": {"deepspeed": "zero3"},
    "zero2": {"deepspeed": "zero2"},
    "ddp": {},
}


def assert_same_findings(rehearsal, alone):
    assert (rehearsal["replies"], rehearsal["moved"]) == (alone["replies"], alone["moved"])
    assert rehearsal["image_effect"] == pytest.approx(alone["image_effect"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3", *exhaustive("zero2", "ddp")])
def test_ranks_rehearse_on_the_runs_engine_and_get_the_same_results_as_one_process(run, ranks, engine):
    rehearsal = ranks.succeed("check", "--rehearse", **run, **ENGINES[engine]).json["rehearsal"]
    assert (rehearsal["engine"], rehearsal["ranks"]) == (engine, 2)
    assert_same_findings(rehearsal, succeed("check", "--rehearse", **run).json["rehearsal"])
    assert not run["output_dir"].exists()


@pytest.mark.slow
@pytest.mark.parametrize("values", [{}, *exhaustive({"optim": "adamw_bf16"}, {"use_peft": True})])
def test_in_sharded_bf16_the_rehearsal_detects_a_small_weight_change(run, ranks, values):
    run |= {"engine": "fsdp", "bf16": True, "learning_rate": 1e-6, **values}
    moved = ranks.succeed("check", "--rehearse", **run).json["rehearsal"]["moved"]
    assert moved.keys() == ({"language"} if "use_peft" in values else {"tower", "projector", "language"})


@pytest.mark.slow
def test_check_starts_the_ranks_and_estimates_memory_for_all_nodes(run):
    run |= {"engine": "fsdp", "nproc_per_node": 2, "nnodes": 2}
    words = isolated([*PROGRAM, "check", "--rehearse", "--json", *flags(**run)])
    done = subprocess.run(words, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["rehearsal"]["engine"], report["rehearsal"]["ranks"]) == ("fsdp", 2)
    assert report["memory"] == succeed("check", **run).json["memory"]
    assert "fewer-ranks" in [finding["code"] for finding in report["findings"]]


def test_a_run_of_several_nodes_is_rehearsed_in_one_process_only_if_it_fits_there(run, monkeypatch):
    run |= {"engine": "fsdp", "nnodes": 8}
    result = succeed("check", "--rehearse", **run)
    assert result.json["rehearsal"]["ranks"] == 1 and "fewer-ranks" in result.codes("warning")
    monkeypatch.setattr(estimate, "_RUNTIME_HOST", estimate.host_memory_bytes())
    result = command("check", "--rehearse", **run)
    assert (result.status, result.error["code"]) == (2, "rehearsal-needs-ranks")
    assert "rehearsal" not in result.json and "memory" in result.json


@pytest.mark.slow
def test_a_run_on_vllm_that_cannot_gather_its_weights_samples_on_the_shards(run):
    """One rank that offloads its shards. The memory estimator is patched to say that nothing fits."""
    program = """
import sys
from vlm_grpo.cli.main import run
from vlm_grpo.distributed.sharded import ShardedRunner
from vlm_grpo.training.memory.estimate import MemoryEstimator
gathered, MemoryEstimator.fits = ShardedRunner.gathered, lambda *_: False
ShardedRunner.gathered = lambda model, head_only: gathered(model, True) if head_only else sys.exit("all gathered")
run(sys.argv[1:])
"""
    values = run | {"engine": "fsdp", "fsdp_cpu_offload": True, "vllm_server_urls": "http://127.0.0.1:8000"}
    words = isolated([PROGRAM[0], "-c", program, "check", "--rehearse", "--json", *flags(**values)])
    done = subprocess.run(words, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    rehearsal = json.loads(done.stdout)["rehearsal"]
    assert (rehearsal["engine"], rehearsal["ranks"]) == ("fsdp", 1)
    assert_same_findings(rehearsal, succeed("check", "--rehearse", **run).json["rehearsal"])
