"""--max_staleness on a real server."""

import json
import shutil
import threading
import time
from statistics import fmean

import pytest
import torch
from PIL import Image
from vlm_grpo.data.order import rows_of_rollout
from vlm_grpo.generation.vllm.pool import GENERATE
from vlm_grpo.models.group import completions_of
from vlm_grpo.rollout.asynchronous import AsynchronousRollouts
from vlm_grpo.training import trainer

from tests.support.episodes import GAMES
from tests.support.rows import read_jsonl, read_rollout, row, write_jsonl
from tests.support.running import REWARDS, command, metrics_of, succeed, weights_of
from tests.support.vllm import IMAGES


@pytest.fixture
def run(run, servers):
    values = {"vllm_server_urls": servers[0].url, "max_staleness": 2, "prompts_per_step": 2, "max_steps": 6}
    return run | IMAGES | values | {"learning_rate": 1e-4, "save_rollouts_steps": 1, "shuffle": False}


def trained_groups(run):
    """By step, counted from 0 like the policy versions."""
    return [read_rollout(path) for path in sorted(run["output_dir"].glob("rollouts/step-*.jsonl"))]


def assert_every_prompt_once_and_within_the_bound(run):
    steps = trained_groups(run)
    expected = [rows_of_rollout(step, 6, run["prompts_per_step"], None) for step in range(run["max_steps"])]
    assert [[group["row"] for group in groups] for groups in steps] == expected
    for step, (groups, metrics) in enumerate(zip(steps, metrics_of(run), strict=True)):
        replies = [reply for group in groups for reply in group["completions"]]
        assert all(len(reply["token_versions"]) == len(reply["token_ids"]) for reply in replies)
        ages = [step - version for reply in replies for version in reply["token_versions"]]
        assert 0 <= min(ages) <= max(ages) == metrics["staleness/max"] <= run["max_staleness"]


def test_an_image_task_is_learned_as_well_as_without_staleness(run, tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{colour}.png")
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("?", "0", image="red.png"), row("?", "1", image="blue.png")])
    run |= {"data_file_paths": rows, "reward_funcs": f"{REWARDS}:parity", "num_generations": 32, "max_steps": 80}
    run |= {"max_completion_length": 1, "min_completion_length": 0, "temperature": 1.0, "learning_rate": 1e-3}
    rewards = {}
    for lag in (0, 2):
        own = run | {"max_staleness": lag, "output_dir": tmp_path / str(lag), "save_rollouts_steps": 0}
        succeed("train", **own)
        steps = metrics_of(own)
        rewards[lag] = [fmean(one["reward"] for one in part) for part in (steps[:3], steps[-10:])]
    print("rewards at the start and at the end, by staleness:", rewards)
    assert all(start < 0.7 and end > 0.9 for start, end in rewards.values())  # ignoring the image gives 0.5
    assert max(one["staleness/max"] for one in steps) == 2 and max(one["rollout_is/max"] for one in steps) > 1.01


def test_a_reply_goes_on_across_a_sync_and_each_token_has_the_log_prob_of_its_version(run, monkeypatch):
    """The first round's replies are short, so the next round's are under way at the first update."""
    from vlm_grpo.generation.vllm.sampler import VllmTurns

    scores, prepare = [], trainer.prepare_rollout
    monkeypatch.setattr(VllmTurns, "_max_tokens", lambda _, request: 300 if request.seed[1] else 2)

    def keep_the_weights(learner, groups, clock):
        scores.append(
            (learner, groups, {name: one.detach().clone() for name, one in learner.policy.trainable().items()})
        )
        return prepare(learner, groups, clock)

    monkeypatch.setattr(trainer, "prepare_rollout", keep_the_weights)
    run |= {"max_steps": 2, "max_completion_length": 300, "min_completion_length": 300, "learning_rate": 3e-3}
    succeed("train", **run)

    learner, groups, _ = scores[1]
    assert metrics_of(run)[1]["staleness/partial_share"] > 0
    for version, (_, _, weights) in enumerate(scores):
        with torch.no_grad():
            for name, weight in learner.policy.trainable().items():
                weight.copy_(weights[name])
        learner.policy.features.weights_changed()
        gaps = {True: [], False: []}
        for reply, row_ in zip(completions_of(groups), learner.logprobs(learner.policy, groups), strict=True):
            for own, sampled, computed in zip(reply.token_versions, reply.sampler_logprobs, row_, strict=True):
                gaps[own == version].append(abs(sampled - computed))
        assert max(gaps[True]) < 1e-3 < fmean(gaps[False])


def test_a_run_that_is_killed_with_a_full_queue_resumes_on_other_ranks(run, train_on_two_ranks, intercept):
    run |= {"save_steps": 1, "save_total_limit": None}
    train_on_two_ranks(run, fault=["killed_with_full_queue", 3], status=-9)
    checkpoint = run["output_dir"] / "checkpoint-2"
    assert [
        one["number"] for one in json.loads((checkpoint / "checkpoint.json").read_text())["queued_rounds"]
    ] == [2, 3]
    queued = [line for path in sorted(checkpoint.glob("training/queue/*")) for line in read_jsonl(path)]
    asked = []
    intercept(lambda _, path, options: asked.append(options) if path == GENERATE else None)

    succeed("train", **run, resume_from_checkpoint=True)

    assert_every_prompt_once_and_within_the_bound(run)
    assert len(queued) == len(asked) == 4  # two rounds come from the checkpoint, and two are sampled
    trained = [group for groups in trained_groups(run)[2:4] for group in groups]
    for saved, group in zip(queued, trained, strict=True):
        assert [one["token_ids"] for one in saved["completions"]] == [
            one["token_ids"] for one in group["completions"]
        ]


@pytest.mark.parametrize("lag", [1, 0])
def test_a_lower_bound_on_resume_samples_the_old_groups_again(run, train_on_two_ranks, lag):
    train_on_two_ranks(run | {"save_steps": 1}, fault=["killed_with_full_queue", 3], status=-9, count=1)
    succeed("train", **run | {"max_staleness": lag}, resume_from_checkpoint=True)

    assert [[group["row"] for group in groups] for groups in trained_groups(run)] == [[0, 1], [2, 3], [4, 5]] * 2
    later = metrics_of(run)[2:]
    assert all(one.get("staleness/max", 0) <= lag for one in later)
    if lag:
        assert later[0]["dropped/groups"] == 4 and later[0]["dropped/completion_length"] >= 2


def test_a_signal_saves_the_unfinished_rounds(run, train_on_two_ranks):
    train_on_two_ranks(run, fault=["in_update", 1, "terminate", 3], status=143)
    train_on_two_ranks(run | {"resume_from_checkpoint": True, "sequence_parallel_size": 2})
    assert_every_prompt_once_and_within_the_bound(run)


def test_episodes_and_validation(run):
    run |= {"env": f"{GAMES}:Gallery", "max_turns": 3, "val_file_paths": run["data_file_paths"], "eval_steps": 2}
    succeed("train", **run | {"max_steps": 4})

    assert_every_prompt_once_and_within_the_bound(run | {"max_steps": 4})
    assert metrics_of(run)[0]["sampler_gap"] < 1e-4 and max(one["episode/turns"] for one in metrics_of(run)) > 1
    for step in (2, 4):
        file = run["output_dir"] / f"validation/step-{step:06}.jsonl"
        replies = [reply for group in read_jsonl(file) for reply in group["completions"]]
        assert {version for reply in replies for version in reply["token_versions"]} == {step}


def test_filtering_and_skipping_keep_the_bound_and_log_what_they_drop(run):
    run |= {"reward_funcs": f"{REWARDS}:only_two_images", "online_filtering": True, "skip_flat_prompts": True}
    succeed("train", **run | {"prompts_per_step": 1, "prompts_per_round": 2, "max_steps": 4, "num_generations": 6})

    assert [[group["row"] for group in groups] for groups in trained_groups(run)] == [[2]] * 4
    steps = metrics_of(run)
    assert all(
        one["staleness/max"] <= 2 and one["dropped/groups"] == 2 * one["filter/rounds"] - 1 for one in steps
    )
    assert all(one["dropped/completion_length"] >= 2 for one in steps)


def test_an_image_that_vanishes_from_several_rounds_at_once_is_skipped(run, mixed, tmp_path, monkeypatch):
    folder, collect = shutil.copytree(mixed.parent, tmp_path / "rows"), AsynchronousRollouts.collect

    def collect_without_the_image(*arguments):
        (folder / "a.png").unlink(missing_ok=True)
        return collect(*arguments)

    monkeypatch.setattr(AsynchronousRollouts, "collect", collect_without_the_image)
    run |= {"data_file_paths": folder / mixed.name, "prompts_per_step": 6, "max_steps": 3, "skip_bad_rows": True}
    assert "image-missing" in succeed("train", **run).codes("warning")
    assert [[group["row"] for group in groups] for groups in trained_groups(run)] == [[0, 2, 2, 3, 4, 5]] * 3


def test_weights_in_the_loss_equal_those_of_a_separate_pass(run, tmp_path, monkeypatch):
    """A veto that rejects nothing makes the learner compute the weights first."""
    collect = AsynchronousRollouts.collect

    def collect_and_wait(source, *arguments):
        """Then both runs sample each round with the same weights."""
        rollout = collect(source, *arguments)
        while len(source.queue.finished()) < len(source.queue.tasks):
            time.sleep(0.01)
        return rollout

    monkeypatch.setattr(AsynchronousRollouts, "collect", collect_and_wait)
    run |= {"max_steps": 3, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "prompts_per_update": 1}
    other = run | {"output_dir": tmp_path / "first", "rollout_is_veto_threshold": [1e9, 0]}
    for one in (run, other):
        succeed("train", **one)
    assert metrics_of(run)[2]["rollout_is/max"] > 1.01
    torch.testing.assert_close(weights_of(run["output_dir"]), weights_of(other["output_dir"]), rtol=0, atol=1e-4)


def test_a_failure_in_the_background_stops_the_step_that_needs_its_groups(run, monkeypatch):
    from vlm_grpo.core.findings import RunError
    from vlm_grpo.rollout.worker import LocalRolloutWorker

    rollout = LocalRolloutWorker.rollout

    def failing(worker, tasks, *arguments):
        if tasks[0].seed[1] == 2:
            raise RunError("reward-failed", "The third round fails.", "None.")
        return rollout(worker, tasks, *arguments)

    monkeypatch.setattr(LocalRolloutWorker, "rollout", failing)
    result = command("train", **run)

    assert result.status == 1 and len(metrics_of(run)) == 2 and (run["output_dir"] / "checkpoint-2").exists()
    assert not [thread for thread in threading.enumerate() if thread.name == "rollouts" and thread.is_alive()]
