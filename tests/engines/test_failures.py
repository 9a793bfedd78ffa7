"""One rank fails, dies or stalls."""

import signal

import pytest

from tests.support.engines import ENGINES, assert_same_run
from tests.support.rows import read_jsonl
from tests.support.running import succeed

pytestmark = pytest.mark.slow


@pytest.fixture
def fail(ranks, job, tmp_path):
    def run(engine, *fault, **own):
        return ranks.command("train", **job | ENGINES[engine] | own, output_dir=tmp_path, fault=fault)

    return run


@pytest.fixture
def resumes_to_the_same_run(job, alone, tmp_path):
    def check(saved):
        assert [path.name for path in sorted(tmp_path.glob("checkpoint-*"))] == [f"checkpoint-{n}" for n in saved]
        assert f"checkpoint-{saved[-1]}" in succeed("train", **job, output_dir=tmp_path).stderr
        assert_same_run(tmp_path, alone())

    return check


def test_a_rank_killed_in_a_step_is_named_with_its_phase(fail, resumes_to_the_same_run, tmp_path):
    result = fail("zero2", "in_update", 1, "kill", 2, save_steps=1)
    assert result.statuses == [1, -signal.SIGKILL] and result.error["code"] == "rank-lost"
    assert "rank 1 on" in result.error["message"] and "update of step 2" in result.error["message"]
    assert read_jsonl(tmp_path / "findings.jsonl")[-1] == result.error | {"step": 1}
    resumes_to_the_same_run([1])


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_in_a_save_leaves_no_partial_checkpoint(fail, resumes_to_the_same_run, victim):
    result = fail("fsdp", "in_save", victim, "kill", 2, save_steps=1)
    assert result.statuses[1 - victim] == 1 and "[rank-lost]" in result.logs[1 - victim]
    assert ("save after step 2" if victim else "master node") in result.logs[1 - victim]
    resumes_to_the_same_run([1])


def test_a_full_disk_ends_all_ranks_and_keeps_the_earlier_checkpoint(fail, resumes_to_the_same_run):
    result = fail("fsdp", "in_save", 0, "fill_disk", 2, save_steps=1, save_total_limit=1)
    assert result.statuses == [1, 1] and result.error["code"] == "save-failed"
    resumes_to_the_same_run([1])


def test_a_stalled_rank_ends_the_run_within_the_limit(fail):
    result = fail("ddp", "in_sampling", 1, "hang", 1, ddp_timeout=15, stuck=1)
    assert result.status == 1 and result.error["code"] == "rank-stalled"
    assert "rank 1 on" in result.error["message"] and "sample of step 1" in result.error["message"]
    assert "rank 0" not in result.error["message"]


def test_a_signal_to_one_rank_makes_all_ranks_save_and_stop(fail, resumes_to_the_same_run):
    result = fail("zero3", "in_update", 1, "terminate", 2)
    assert result.statuses == [143, 143] and result.error["code"] == "interrupted"
    resumes_to_the_same_run([1])


def test_a_bad_row_on_one_rank_stops_all_ranks_and_loses_no_step(fail, resumes_to_the_same_run):
    result = fail("fsdp", "in_sampling", 1, "refuse_row", 3)
    assert result.statuses == [2, 2] and result.error["code"] == "image-unreadable"
    resumes_to_the_same_run([2])


def test_a_bug_on_one_rank_keeps_its_traceback_and_is_named_by_the_others(fail):
    result = fail("fsdp", "in_update", 1, "crash", 1)
    assert result.statuses == [1, 1] and result.error["code"] == "rank-crashed"
    assert "Rank 1" in result.error["message"] and "KeyError: 'a bug'" in result.logs[1]


def test_ranks_with_different_settings_or_models_are_refused(ranks, job, tiny, tmp_path):
    for words, what in (
        (["--seed", "1"], "seed"),
        (["--model_name_or_path", str(tiny("qwen2_5_vl", 1))], "model"),
    ):
        result = ranks.command("train", **job, output_dir=tmp_path / "run", own_words={"1": words})
        assert result.statuses == [2, 2] and result.error["code"] == "ranks-differ"
        assert what in result.error["message"] and not (tmp_path / "run").exists()
