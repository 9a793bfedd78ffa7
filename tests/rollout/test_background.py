"""What the threads of asynchronous sampling share with the training thread. The runs on vLLM are in vllm_cpu/."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from vlm_grpo.config.components import DataConfig, RewardConfig
from vlm_grpo.core.interrupts import Interrupted, StopRequest
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.core.workers import WorkerDied
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.example import Origin
from vlm_grpo.envs.channel import Channel
from vlm_grpo.generation.vllm import pool
from vlm_grpo.generation.vllm.backend import VllmPrompt
from vlm_grpo.generation.vllm.remote import Remote
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.queue import RolloutQueue
from vlm_grpo.rollout.sources import Backlog
from vlm_grpo.rollout.worker import LocalRolloutWorker, RolloutTask
from vlm_grpo.training.checkpoints import queued

from tests.rewards.test_workers import ONE_ATTEMPT, eventually, reward_file
from tests.support.episodes import reward_sources
from tests.support.loopback_server import serving
from tests.support.running import Parts, settings_of

TASK = RolloutTask(0, 2, (0, 0, 0))


def in_the_queue(function, stop, device="cpu"):
    """Calls the function in place of a rollout, and returns its result."""
    worker = SimpleNamespace(rollout=lambda *_: [function()])
    with closing(RolloutQueue(lambda: worker, stop, torch.device(device))) as queue:
        return queue.rollout([TASK], 0, 0, Stopwatch())[0]


def test_only_the_training_thread_shows_progress_to_the_heartbeat():
    threads = set()
    stop = StopRequest(on_check=lambda: threads.add(threading.current_thread()))
    in_the_queue(stop.check, stop)
    assert threads == {threading.current_thread()}


def test_a_background_thread_uses_the_device_of_its_rank(monkeypatch):
    devices = {}
    monkeypatch.setattr(
        torch.accelerator, "set_device_index", lambda one: devices.update({threading.get_ident(): one})
    )
    assert in_the_queue(lambda: devices.get(threading.get_ident()), StopRequest(), "cuda:3") == torch.device(
        "cuda:3"
    )


def test_rounds_that_overlap_each_give_their_own_step_to_a_reward(tiny, mixed, tmp_path):
    source = "def reward(completions, trainer_state, **_): return [trainer_state.global_step] * len(completions)"
    parts = Parts(tiny("qwen3_vl"), mixed, reward_funcs=reward_file(tmp_path, source), max_completion_length=2)
    with (
        closing(open_training_rows(DataConfig.of(parts.settings))) as rows,
        reward_sources(parts.settings) as rewards,
    ):

        def rewards_at(step, sampler):
            (group,) = LocalRolloutWorker(rows, parts.encoder, sampler, rewards).rollout(
                [TASK], step, 0, Stopwatch()
            )
            return [one.score.total for one in group.completions]

        def sample_while_a_later_round_finishes(*arguments):
            assert rewards_at(4, parts.sampler) == [4, 4]
            return parts.sampler.sample(*arguments)

        slow = SimpleNamespace(sample=sample_while_a_later_round_finishes, occupancy=parts.sampler.occupancy)
        assert rewards_at(3, slow) == [3, 3]


def test_a_reward_call_does_not_get_the_scores_of_an_interrupted_one(tmp_path):
    source = f"""
    import pathlib, time

    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == 1:
            pathlib.Path({str(tmp_path / "called")!r}).touch()
            time.sleep(2)
        return [trainer_state.global_step] * len(completions)
    """
    stop = StopRequest()
    stop.make_other_threads_background()
    config = RewardConfig.of(settings_of(reward_funcs=reward_file(tmp_path, source)))
    with closing(Scorer(config, stop=stop)) as scorer, ThreadPoolExecutor(1) as thread:
        first = thread.submit(scorer.score, ONE_ATTEMPT, finished_steps=1)
        eventually((tmp_path / "called").exists)
        stop.stop_background()
        assert isinstance(first.exception(), Interrupted)
        assert [score.total for score in scorer.score(ONE_ATTEMPT, finished_steps=2)] == [2]


def test_a_thread_that_waits_for_an_environment_learns_that_another_closed_it():
    stop = StopRequest()
    channel = Channel(stop)
    checks = iter([lambda: None, channel.close])  # the first check is before sending, the second while waiting
    stop.on_check = lambda: next(checks)()
    with closing(channel), pytest.raises(WorkerDied, match="an earlier failure"):
        channel.ask([0], 20, 20, calls=[])


def test_all_threads_of_a_rank_share_one_limit_on_open_requests(monkeypatch):
    monkeypatch.setattr(pool, "_REQUESTS_AT_ONCE", 3)
    under_way, counts, full = [], [], threading.Barrier(3, timeout=20)

    def answer(call):
        under_way.append(call)
        full.wait()
        time.sleep(0.05)  # a request beyond the limit would arrive now
        counts.append(len(under_way))
        under_way.pop()
        choice = {"index": 0, "finish_reason": "stop", "token_ids": [7], "weight_versions": None}
        choice["logprobs"] = {"content": [{"logprob": -1.0}]}
        return 200, {"prompt_token_ids": call.json["token_ids"], "choices": [choice]}

    rounds = [[VllmPrompt([3 * n + i], [], {}, "", Origin("rows.jsonl", 1)) for i in range(3)] for n in range(3)]
    with serving(answer) as (url, calls), closing(Remote(url, "VLLM_API_KEY", 20)) as server:
        dispatcher = pool.Dispatcher(pool.Pool([server], print), server, 0, StopRequest())
        with ThreadPoolExecutor(3) as threads:
            assert [len(outputs) for outputs in threads.map(dispatcher.run, rounds)] == [3, 3, 3]
    assert len(calls) == 9 and max(counts) == 3


@pytest.mark.parametrize(("ranks", "expected"), [(2, [1]), (3, [0, 1])])
def test_a_rank_reads_only_its_own_queued_groups_unless_the_rank_count_changed(
    tiny, mixed, tmp_path, ranks, expected
):
    parts = Parts(tiny("qwen3_vl"), mixed, max_completion_length=2)
    for rank, group in enumerate(parts.sample([0, 1])):
        group.row = rank
        files = queued.own_files(Backlog([], {5: [group]}), SimpleNamespace(rank=rank, size=2))
        queued.write_files(tmp_path, files)
    world = SimpleNamespace(rank=1, size=ranks, tick=lambda: None)
    groups = queued.read_round(tmp_path, parts.examples, parts.encoder, world, 5, [0, 1])
    assert [group.row for group in groups] == expected
