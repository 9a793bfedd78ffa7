"""Training on episodes through the command line."""

from statistics import fmean

import pytest

from tests.support.episodes import GAMES
from tests.support.rows import read_rollout, write_jsonl
from tests.support.running import REWARDS, assert_same_weights, command, metrics_of, succeed


@pytest.fixture
def run(tiny, tmp_path):
    sizes = {"prompts_per_step": 2, "num_generations": 4, "max_completion_length": 4, "max_steps": 2}
    values = {"model_name_or_path": tiny("qwen3_vl"), "output_dir": tmp_path / "run", "learning_rate": 1e-3}
    return {**values, **sizes, "use_cpu": True, "max_turns": 3}


def groups_of(run):
    return [
        group for path in sorted(run["output_dir"].glob("rollouts/step-*.jsonl")) for group in read_rollout(path)
    ]


@pytest.mark.slow
def test_the_model_learns_to_read_the_image_of_the_second_turn(run):
    run |= {"env": f"{GAMES}:Recall", "val_file_paths": "generated@4", "beta": 0, "learning_rate": 2e-3}
    run |= {"prompts_per_step": 4, "num_generations": 16, "max_completion_length": 1, "max_steps": 50}
    result = succeed("train", **run, save_rollouts_steps=0, per_device_train_batch_size=64)
    rewards = [metrics["reward"] for metrics in metrics_of(run)]
    assert fmean(rewards[:5]) < 0.6 and fmean(rewards[-10:]) > 0.9  # ignoring the image gives 0.5
    before, after = result.json["validation"]
    assert before["accuracy"] < after["accuracy"] == 1 and after["episode/turns"] == 2
    assert max(metrics["sampler_gap"] for metrics in metrics_of(run)) < 1e-4


@pytest.mark.slow
def test_a_run_resumes_within_a_rollout_and_trains_on_saved_rollouts(run, tmp_path):
    run |= {"env": f"{GAMES}:Gallery", "lr_scheduler_type": "constant", "adv_estimator": "remax", "beta": 0}
    succeed("train", **run | {"max_steps": 3}, num_iterations=2)
    stopped = run | {"output_dir": tmp_path / "stopped", "num_iterations": 2}
    succeed("train", **stopped | {"max_steps": 1})
    stopped |= {"resume_from_checkpoint": True}
    assert command("train", **stopped | {"env": f"{GAMES}:Recall"}).error["code"] == "resume-mismatch"
    succeed("train", **stopped | {"max_steps": 3})
    assert_same_weights(tmp_path / "stopped", run["output_dir"])
    replayed = run | {"output_dir": tmp_path / "replayed", "debug_rollout_dir": run["output_dir"] / "rollouts"}
    succeed("train", **replayed, debug_train=True)
    assert metrics_of(replayed)[0]["grad_norm"] == metrics_of(run)[0]["grad_norm"] > 0


def test_failed_episodes_are_left_out_and_the_run_continues(run, tmp_path):
    rows = [{"env_class": "mine", **columns} for columns in ({"flaky": True}, {"poisoned": True}, {})]
    run |= {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows), "prompts_per_step": 3, "max_turns": 2}
    run |= {"env_classes": {"mine": f"{GAMES}:Misbehaving"}, "env_config": {"log": str(tmp_path / "closed")}}
    result = succeed("train", **run, reward_funcs=f"{GAMES}:turn_count", reward_weights=10)
    assert set(result.codes("warning")) == {"episode-failed"}
    failed_fractions = set()
    for group in groups_of(run):
        failed = [c for c in group["completions"] if c["episode"]["ending"] == "failed"]
        valid = [c for c in group["completions"] if c not in failed]
        failed_fractions.add(len(failed) / 4)
        assert not any(any(c["loss_weights"]) or abs(c["advantage"]) > 1e-9 for c in failed)
        for completion in valid:
            score, earned = completion["score"], sum(turn.get("reward", 0) for turn in completion["turns"])
            assert score["total"] == earned + 10 * 2 and score["parts"]["env"] == earned
            assert score["parts"]["turn_count/tokens"] == sum(completion["loss_mask"])
    assert {0, 1} < failed_fractions and all(
        0.3 < m["episode/failed"] < 0.7 and m["grad_norm"] for m in metrics_of(run)
    )


def test_single_turn_rows_train_together_with_episodes(run, tmp_path):
    chat = {"prompt": [{"role": "user", "content": "2+2?"}], "reward_spec": {"ground_truth": "4"}}
    rows = write_jsonl(tmp_path / "rows.jsonl", [{**chat, "env_class": name} for name in ("gsm8k", "geometry3k")])
    run |= {"data_file_paths": rows, "val_file_paths": rows, "max_steps": 1, "eval_on_start": False}
    result = succeed("train", **run, reward_funcs=f"{REWARDS}:spread", per_device_train_batch_size=8)
    assert {group["line"]: "turns" in group["completions"][0] for group in groups_of(run)} == {1: False, 2: True}
    assert result.json["validation"][0]["rewards/env/first_attempt_accuracy"] == 0


@pytest.mark.slow
def test_the_maze_recipe_is_checked_and_trains_without_a_data_file(run):
    run |= {"recipe": "skyrl-maze-sft", "prompts_per_update": 1, "val_max_rows": 2, "eval_on_start": False}
    result = succeed("check", "--rehearse", **run)
    assert result.json["prompt_tokens"]["min"] > 400 and result.json["rehearsal"]["episode/turns"] == 3
    assert result.json["rehearsal"]["moved"].keys() == {"tower", "projector", "language"}
    assert "episode-too-long" in succeed("check", **run, max_episode_length=800).codes("warning")
    assert command("check", **run, max_prompt_length=100).error["code"] == "prompt-too-long"
    succeed("train", **run)
    starts = [group["images"][0] for group in groups_of(run)]
    assert len(set(starts)) == len(starts) == 4
    # A random reply has no valid action, so the next frame equals the first.
    assert groups_of(run)[0]["completions"][0]["turns"][1]["images"] == starts[:1]
    assert metrics_of(run)[0]["episode/out_of_turns"] == 1 and metrics_of(run)[0]["completion_length"] <= 3 * 4
