"""Reward worker processes: how many start, which signals they obey, and whether their children are cleaned up."""

import os
import py_compile
import signal
import subprocess
import textwrap
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
from vlm_grpo.config.components import RewardConfig
from vlm_grpo.core import processes as cores
from vlm_grpo.core.findings import RunError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.data.example import Example, Origin
from vlm_grpo.rewards import builtin
from vlm_grpo.rewards.reply import Reply
from vlm_grpo.rewards.scorer import Attempt, Scorer

from tests.support.rows import write_jsonl
from tests.support.running import PROGRAM, command, metrics_of, settings_of, succeed

ROW = Example((), "?", "4", Origin("rows.jsonl", 1))
ONE_ATTEMPT = [Attempt(ROW, "4")]


def reward_file(tmp_path, source):
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    return f"{tmp_path / 'mine.py'}:reward"


def scorer_of(tmp_path, source, **values):
    return closing(Scorer(RewardConfig.of(settings_of(reward_funcs=reward_file(tmp_path, source), **values))))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_pool_grows_only_under_load_and_keeps_the_order(monkeypatch):
    jobs = [("all_match", Reply(str(n % 3), "0")) for n in range(300)]
    with closing(builtin.BuiltinGraders(30, StopRequest(), max_workers=3)) as graders:
        assert [grade.score for grade in graders.grade(jobs[:1])] == [1] and len(graders.processes) == 1
        monkeypatch.setattr(builtin, "_GROW_AFTER_SECONDS", 0)
        eventually(lambda: graders.grade(jobs) and len(graders.processes) == 3)
        assert [grade.score for grade in graders.grade(jobs)] == [1, 0, 0] * 100
        assert len(graders.processes) == 3


def test_a_stuck_worker_does_not_block_other_replies():
    jobs, before = [("all_match", Reply("a", "a"))] * 4, set(psutil.Process().children())
    with closing(builtin.BuiltinGraders(60, StopRequest(), max_workers=2)) as graders:
        graders.grade(jobs[:1])
        (first,) = set(psutil.Process().children()) - before
        first.suspend()

        def kill_first_when_the_others_are_done():
            others = set(psutil.Process().children()) - before - {first}
            if others and not any(worker.is_busy for worker in graders._workers[1:]):
                first.kill()

        graders._stop.on_check = kill_first_when_the_others_are_done
        first_result, *others = graders.grade(jobs)
    assert first_result == "error" and [grade.score for grade in others] == [1, 1, 1]


@pytest.mark.parametrize(
    ("quota", "ranks", "expected"), [(None, 1, 16), (None, 8, 2), ("max 100000", 32, 1), ("350000 100000", 2, 2)]
)
def test_a_ranks_share_of_the_cores(tmp_path, monkeypatch, quota, ranks, expected):
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert cores.cores_of_rank(tmp_path / "cpu.max") == expected


def test_reward_file_workers_run_in_parallel_on_complete_groups(tmp_path):
    source = """
        import os, pathlib, time

        def reward(completions, **_):
            folder = pathlib.Path(__file__).parent
            (folder / f"{os.getpid()}.started").touch()
            while len(list(folder.glob("*.started"))) < 2:
                time.sleep(0.01)
            return [{"overall": int(one[0]["content"]), "pid": os.getpid()} for one in completions]
        """
    rows = [replace(ROW) for _ in range(3)]
    attempts = [Attempt(rows[n % 3], str(n)) for n in range(9)]
    with scorer_of(tmp_path, source, reward_plugin_workers=2, reward_plugin_timeout=60) as scorer:
        scores = scorer.score(attempts)
    assert [score.total for score in scores] == list(range(9))
    pids = [score.parts["reward/pid"] for score in scores]
    assert pids == pids[:3] * 3 and len(set(pids)) == 2


def test_a_rewards_children_can_be_terminated_and_end_with_the_run(tmp_path):
    source = """
        import multiprocessing, os, subprocess, time
        from concurrent.futures import ProcessPoolExecutor

        pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))

        def reward(completions, **_):
            forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            forked.start(), forked.terminate(), forked.join()
            program = subprocess.Popen(["sleep", "600"])
            program.terminate()
            return [{"overall": forked.exitcode + program.wait(), "pid": pool.submit(os.getpid).result()}]
        """
    with scorer_of(tmp_path, source, reward_plugin_timeout=60) as scorer:
        (score,) = scorer.score(ONE_ATTEMPT)
        assert score.total == -2 * signal.SIGTERM and not has_ended(score.parts["reward/pid"])
    eventually(lambda: has_ended(score.parts["reward/pid"]))


def test_a_crash_is_seen_while_a_child_holds_the_pipe(tmp_path):
    source = "import os, time\ndef reward(completions):\n    os._exit(7) if os.fork() else time.sleep(600)"
    with scorer_of(tmp_path, source) as scorer, pytest.raises(RunError, match="status 7"):
        scorer.score(ONE_ATTEMPT)


def test_a_worker_survives_the_signals_that_stop_a_job(tmp_path):
    source = """
        import os, signal

        def reward(completions):
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                os.kill(os.getpid(), number)
            return [os.getpgrp()]
        """
    with scorer_of(tmp_path, source) as scorer:
        assert scorer.score(ONE_ATTEMPT)[0].total not in (0, os.getpgrp())


def test_a_busy_worker_and_its_children_end_when_the_trainer_is_killed(tmp_path):
    source = """
        import os, subprocess, time

        def reward(completions):
            print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
            time.sleep(600)
        """
    replies = write_jsonl(tmp_path / "replies.jsonl", [{"response": "a"}])
    argv = [*PROGRAM, "score", replies, "--reward_funcs", reward_file(tmp_path, source)]
    with subprocess.Popen(argv, stderr=subprocess.PIPE) as trainer:
        pids = trainer.stderr.readline().split()
        trainer.kill()
    assert len(pids) == 2
    eventually(lambda: all(map(has_ended, pids)))


def test_a_memory_leak_in_a_reward_shows_in_the_peak_memory_metrics(run, tmp_path):
    source = "kept = []\ndef reward(prompts):\n    kept.append(b'x' * 10**8)\n    return [0] * len(prompts)"
    succeed("train", **run | {"reward_funcs": reward_file(tmp_path, source)})
    first, second = metrics_of(run)
    assert second["memory/workers_peak_gb"] - first["memory/workers_peak_gb"] == pytest.approx(0.1, abs=0.02)
    assert second["memory/host_peak_gb"] - first["memory/host_peak_gb"] > 0.08


def test_an_edit_of_equal_length_in_the_same_second_takes_effect(tmp_path):
    (tmp_path / "package").mkdir()
    sources = {
        "mine.py": "import beside, package.inner\nreward = lambda completions: [N + beside.n + package.inner.n]",
        "beside.py": "n = N0",
        "package/inner.py": "n = N00",
    }
    for name, source in sources.items():
        for digit in "12":
            (tmp_path / name).write_text(source.replace("N", digit))
            os.utime(tmp_path / name, (1e9, 1e9))
            if digit == "1":
                py_compile.compile(tmp_path / name, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    replies = write_jsonl(tmp_path / "replies.jsonl", [{"response": "a"}])
    assert command("score", replies, reward_funcs=f"{tmp_path / 'mine.py'}:reward").json["scores"] == [222]
