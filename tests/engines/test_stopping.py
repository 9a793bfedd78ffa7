"""Every cause of a stop on every engine, with a save that takes longer than the watchdog's limits."""

import os

import pytest
import torch
from vlm_grpo.training.checkpoints.manifest import open_checkpoint

from tests.support.engines import ENGINES
from tests.support.rows import read_jsonl
from tests.support.running import REWARDS, weights_of

pytestmark = pytest.mark.slow

# Each cause occurs in the second step. The values are the fault, the exit status and the finding code.
CAUSES = {
    "sigterm": (["in_update", 1, "terminate", 2], 143, "interrupted"),
    "sighup": (["in_sampling", 0, "hang_up", 2], 129, "interrupted"),
    "reward": ([], 1, "reward-raised"),
    "bad_row": (["in_sampling", 1, "refuse_row", 2], 2, "image-unreadable"),
    "memory_in_sampling": (["in_sampling", 1, "out_of_memory", 2], 1, "out-of-memory"),
}
FAILING_REWARD = """
import pathlib
{source}
def failing(completion_ids, **_):
    if pathlib.Path({log!r}).exists():
        raise ValueError("the service is down")
    return spread(completion_ids)
"""


@pytest.fixture
def stop(ranks, job, tmp_path):
    def run(engine, fault, **own):
        values = job | ENGINES[engine] | own
        return ranks.command("train", **values, output_dir=tmp_path / "run", fault=["on_slow_disk", *fault])

    return run


@pytest.fixture
def assert_first_step_saved(alone, tmp_path):
    def check(result):
        assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-1"], result.stderr
        saved, expected = (folder / "checkpoint-1" for folder in (tmp_path / "run", alone(save_steps=1)))
        assert open_checkpoint(saved).manifest.resumable and "steps-lost" not in result.codes()
        torch.testing.assert_close(weights_of(saved), weights_of(expected), rtol=0, atol=1e-5)

    return check


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_all_ranks_save_the_finished_step(stop, assert_first_step_saved, engine, cause, tmp_path):
    (fault, status, code), own = CAUSES[cause], {}
    if cause == "reward":
        log = os.fspath(tmp_path / "run/metrics.jsonl")
        (tmp_path / "reward.py").write_text(FAILING_REWARD.format(source=REWARDS.read_text(), log=log))
        own = {"reward_funcs": f"{tmp_path}/reward.py:failing"}
    result = stop(engine, fault, **own)
    assert (result.statuses, result.error["code"]) == ([status] * 2, code), result.stderr
    assert_first_step_saved(result)


def test_ddp_saves_after_one_rank_runs_out_of_memory_in_the_update(stop, assert_first_step_saved):
    result = stop("ddp", ["in_pass", 1, "out_of_memory", 2])
    assert (result.statuses, result.error["code"]) == ([1, 1], "out-of-memory")
    assert_first_step_saved(result)


@pytest.mark.parametrize(("engine", "victim"), [("fsdp", 1), ("zero2", 1), ("zero3", 0)])
def test_a_sharded_pass_that_runs_out_of_memory_says_what_is_lost(stop, engine, victim, tmp_path):
    result = stop(engine, ["in_pass", victim, "out_of_memory", 3])
    assert (result.statuses, result.error["code"]) == ([1, 1], "out-of-memory"), result.stderr
    (lost,) = [f for f in read_jsonl(tmp_path / "run/findings.jsonl") if f["code"] == "steps-lost"]
    assert "2 finished steps are lost" in lost["message"] and "steps-lost" in result.codes("warning")
