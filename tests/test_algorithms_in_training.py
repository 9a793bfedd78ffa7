"""Tests of the algorithms that run the complete trainer."""

import signal
from statistics import fmean

import pytest
import torch
from PIL import Image
from vlm_grpo.config.algorithm_settings import PRESETS
from vlm_grpo.training.learner.learner import Learner

from tests.support.rows import read_rollout, row, write_jsonl
from tests.support.running import REWARDS, assert_same_weights, command, metrics_of, succeed

VARIANTS = {
    **{name: {"algorithm": name} for name in PRESETS},
    # By step 40, DAPO gets every reply right, so its filter would keep no group.
    "dapo": {"algorithm": "dapo", "max_steps": 20},
    "dr_grpo": {"adv_estimator": "dr_grpo"},
    "gdpo": {"adv_estimator": "gdpo"},
    "grpo_passk": {"adv_estimator": "grpo_passk", "num_generations": 2, "prompts_per_step": 64},
    "gspo by sequence": {"algorithm": "gspo", "loss_type": "gspo"},
    "adamw_bf16": {"optim": "adamw_bf16"},
}


@pytest.mark.parametrize("variant", list(dict.fromkeys([*PRESETS, *VARIANTS])))
@pytest.mark.slow
def test_each_algorithm_learns_a_task_that_needs_the_image(run, tmp_path, variant):
    for answer, colour in enumerate(("red", "blue")):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{answer}.png")
    rows = write_jsonl(tmp_path / "colours.jsonl", [row("?", n % 2, image=f"{n % 2}.png") for n in range(64)])
    run |= {"data_file_paths": rows, "reward_funcs": f"{REWARDS}:parity", "freeze_vision_modules": True}
    run |= {"prompts_per_step": 4, "num_generations": 32, "per_device_train_batch_size": 64, "optimizer_steps": 2}
    run |= {"max_completion_length": 1, "max_steps": 40, "learning_rate": 3e-3, "save_strategy": "no"}
    succeed("train", **run | VARIANTS[variant])
    rewards = [metrics["reward"] for metrics in metrics_of(run)]
    assert rewards[0] < 0.65 and fmean(rewards[-3:]) > 0.8  # ignoring the image gives 0.5


@pytest.mark.parametrize(
    "values",
    [
        {"loss_avg_mode": "token", "optimizer_steps": 2, "ppo_epochs": 2, "mask_truncated_completions": True},
        {"algorithm": "gspo", "prompts_per_update": 1},
        {"algorithm": "reinforce_plus_plus", "gamma": 0.9, "beta": 0.1, "rollout_is_threshold": [2, 0.5]},
    ],
    ids=["token", "gspo", "reinforce"],
)
@pytest.mark.slow
def test_token_budgets_and_the_plain_path_give_the_same_run(run, tmp_path, values):
    def outcome(name, **batching):
        own = (
            run | values | batching | {"output_dir": tmp_path / name, "prompts_per_step": 4, "learning_rate": 1e-4}
        )
        succeed("train", **own | {"max_completion_length": 12})
        return [metrics[key] for metrics in metrics_of(own) for key in ("reward", "grad_norm")]

    one_batch = outcome("whole", pack_max_length=9999)
    assert outcome("budget", pack_max_length=85) == pytest.approx(one_batch, rel=2e-4)
    assert outcome("plain", share_prompt=False) == pytest.approx(one_batch, rel=2e-4)


def test_later_updates_use_the_sampling_weights_as_the_old_policy(run):
    succeed(
        "train", **run | {"prompts_per_step": 5, "max_steps": 1}, optimizer_steps=4, ppo_epochs=2, epsilon=0.01
    )
    (metrics,) = metrics_of(run)
    assert metrics["updates"] == 8 and metrics["sampler_gap"] < 1e-5 and metrics["clip_ratio"] > 0.1


def test_sampler_gap_is_logged_even_when_no_group_has_a_learning_signal(run):
    succeed("train", **run | {"reward_funcs": f"{REWARDS}:constant"}, beta=0)
    assert [0 <= metrics["sampler_gap"] < 1e-5 for metrics in metrics_of(run)] == [True, True]


def groups_of(run, step):
    return read_rollout(run["output_dir"] / f"rollouts/step-{step:06d}.jsonl")


def test_kl_in_the_reward_and_remaxs_greedy_baseline(run):
    succeed(
        "train", **run | {"num_generations": 1}, algorithm="remax", use_kl_loss=False, kl_penalty="kl", beta=0.5
    )
    for group in groups_of(run, 2):
        (c,) = group["completions"]
        kl = sum(c["old_logprobs"]) - sum(c["reference_logprobs"])
        assert kl != 0 and c["advantage"] == pytest.approx(c["score"]["total"] - 0.5 * kl - group["greedy_reward"])


def test_an_adaptive_beta_follows_the_kl(run):
    succeed("train", **run | {"max_steps": 3}, beta=0.1, kl_type="adaptive", kl_target=1e-6, kl_horizon=8)
    assert [metrics["beta"] for metrics in metrics_of(run)] == pytest.approx([0.1, 0.08, 0.096])


@pytest.fixture
def partial_signal(run, tmp_path):
    """Only rows whose answer is `live` have rewards that differ."""
    source = """
def main(completion_ids, solution):
    return [sum(ids) % 7 / 7 * ("live" in answer) for ids, answer in zip(completion_ids, solution)]
"""
    (tmp_path / "half.py").write_text(source)
    rows = write_jsonl(tmp_path / "half.jsonl", [row(f"{n}?", "dead" if n % 3 else "live") for n in range(12)])
    return run | {
        "data_file_paths": rows,
        "reward_funcs": tmp_path / "half.py",
        "online_filtering": True,
        "shuffle": False,
    }


def test_filtering_refills_the_step_and_the_next_step_continues_from_the_next_row(partial_signal):
    succeed("train", **partial_signal, prompts_per_round=1)
    assert [[group["line"] for group in groups_of(partial_signal, step)] for step in (1, 2)] == [[1, 4], [7, 10]]
    assert [(m["filter/rounds"], m["filter/kept_share"]) for m in metrics_of(partial_signal)] == [
        (4, 0.5),
        (6, 1 / 3),
    ]


def test_filtering_has_a_bounded_number_of_tries(partial_signal, tmp_path):
    short = succeed("train", **partial_signal | {"max_steps": 1}, max_try_make_batch=1)
    assert "filter-exhausted" in short.codes("warning") and len(groups_of(partial_signal, 1)) == 1
    partial_signal["output_dir"] = tmp_path / "other"
    result = command("train", **partial_signal, filter_low=5, max_try_make_batch=3)
    assert (result.status, result.error["code"]) == (1, "filter-exhausted") and "none of 6" in result.stderr
    assert "main" in command("train", **partial_signal, filter_key="acuracy").error["message"]


def test_long_replies_are_penalised_and_truncated_replies_are_masked(run):
    values = {"overlong_buffer_length": 4, "overlong_penalty_factor": 2, "mask_truncated_completions": True}
    succeed("train", **run | {"prompts_per_step": 6}, **values)
    completions = [c for group in groups_of(run, 1) for c in group["completions"]]
    assert {c["finished"] for c in completions} == {True, False}
    for c in completions:
        assert c["score"]["total"] == pytest.approx(
            c["score"]["parts"]["spread"] - 2 * max(0, len(c["token_ids"]) - 2) / 4
        )
        assert set(c["loss_weights"]) == {float(c["finished"])}


@pytest.mark.parametrize(
    "values",
    [
        {"kl_type": "adaptive", "kl_horizon": 8, "use_kl_loss": False, "ppo_epochs": 2},
        {"online_filtering": True, "filter_low": 0.35, "num_iterations": 2},
        {"optim": "adamw_bf16", "fp32_lm_head": True},
        {"routing_replay": True, "num_iterations": 2, "algorithm": "reinforce_plus_plus"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_kind_of_state_survives_a_resume(run, tiny, tmp_path, values):
    run |= {"model_name_or_path": tiny("qwen3_vl_moe"), "max_steps": 6, "save_steps": 3, **values}
    succeed("train", **run)
    succeed(
        "train",
        **run | {"output_dir": tmp_path / "resumed"},
        resume_from_checkpoint=run["output_dir"] / "checkpoint-3",
    )
    assert_same_weights(tmp_path / "resumed", run["output_dir"])


def test_a_signal_between_the_updates_of_a_step_lets_the_step_end(run, tmp_path, monkeypatch):
    run |= {"optimizer_steps": 2, "max_steps": 3}
    apply = Learner.apply_gradients
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "apply_gradients", lambda *a: (signal.raise_signal(signal.SIGTERM), apply(*a))[1])
        assert command("train", **run).status == 143
    assert [metrics["updates"] for metrics in metrics_of(run)] == [2]
    succeed("train", **run)
    succeed("train", **run | {"output_dir": tmp_path / "unbroken"})
    assert_same_weights(tmp_path / "unbroken", run["output_dir"])


def test_saved_rollouts_train_as_live_ones_do(run, tiny, tmp_path):
    run |= {
        "model_name_or_path": tiny("qwen3_vl_moe"),
        "routing_replay": True,
        "algorithm": "remax",
        "max_steps": 1,
    }
    saved = {"debug_rollout_dir": tmp_path / "saved"}
    succeed("train", **run, debug_rollout=True, **saved)
    assert not list(run["output_dir"].rglob("*.safetensors")) and "grad_norm" not in metrics_of(run)[0]
    assert command("train", **run | {"output_dir": tmp_path / "again"}, debug_rollout=True, **saved).status == 2

    succeed("train", **run | {"output_dir": tmp_path / "live"})
    assert (
        succeed(
            "train", **run | {"output_dir": tmp_path / "replayed", "max_steps": 9}, debug_train=True, **saved
        ).json["step"]
        == 1
    )
    assert_same_weights(tmp_path / "live", tmp_path / "replayed")
    changed = run | {"output_dir": tmp_path / "other", "question_template": "{Question}!"}
    assert command("train", **changed, debug_train=True, **saved).error["code"] == "rollout-mismatch"


def test_exports_at_intervals_leave_lora_training_untouched(run, tmp_path):
    run |= {"use_peft": True, "max_steps": 5, "lr_scheduler_type": "constant"}
    succeed("train", **run, hf_interval=2, hf_max_keep=2)
    assert sorted(path.name for path in run["output_dir"].glob("hf-step-*")) == ["hf-step-4", "hf-step-5"]
    succeed("train", **run | {"output_dir": tmp_path / "four", "max_steps": 4})
    assert_same_weights(run["output_dir"] / "hf-step-4", tmp_path / "four")


def test_running_out_of_memory_between_two_updates_saves_and_says_that_the_step_is_unfinished(run, monkeypatch):
    accumulate, calls = Learner.accumulate_gradients, iter(range(1, 9))

    def fail_in_the_fourth(*arguments):
        if next(calls) == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return accumulate(*arguments)

    monkeypatch.setattr(Learner, "accumulate_gradients", fail_in_the_fourth)
    result = command("train", **run, optimizer_steps=2)
    assert result.error["code"] == "out-of-memory" and "step-unfinished" in result.codes("warning")
    assert "Step 2 failed after 1 of its updates" in result.stderr and "steps-lost" not in result.codes()
    assert "checkpoint-1" in succeed("train", **run, optimizer_steps=2).stderr and len(metrics_of(run)) == 2
