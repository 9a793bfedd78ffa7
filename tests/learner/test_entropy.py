"""The entropy metric, the entropy bonus, the high-entropy token mask, and GDPO."""

import math
from statistics import fmean, stdev

import pytest
import torch
from vlm_grpo.algorithms.advantages import gdpo_advantages
from vlm_grpo.models.distribution import TokenDistribution

from tests.support.rows import read_rollout
from tests.support.running import REWARDS, command, metrics_of, succeed


def completions_of(run, step=1):
    groups = read_rollout(run["output_dir"] / f"rollouts/step-{step:06d}.jsonl")
    return [completion for group in groups for completion in group["completions"]]


@pytest.mark.parametrize("entropy_weight", [0, 0.7])
def test_entropy_and_its_gradient_equal_those_of_plain_autograd(entropy_weight):
    torch.manual_seed(0)
    logits, tokens = torch.randn(5, 9, requires_grad=True), torch.tensor([0, 1, 2, 3, 4])
    weights, kept = torch.randn(2, 5), [0, 1, 2, 3, 4, 5, 6, 8]
    distribution = TokenDistribution(0.7, placeholder_ids=(7,), end_ids=(8,))
    plain = torch.distributions.Categorical(logits=logits[:, kept] / 0.7)
    results = []
    for logprobs, entropy in (
        distribution.score(tokens, logits, torch.arange(5), with_entropy=True),
        (plain.log_prob(tokens), plain.entropy()),
    ):
        loss = logprobs @ weights[0] + (entropy_weight * entropy @ weights[1] if entropy_weight else 0)
        results.append((entropy, *torch.autograd.grad(loss, logits)))
    torch.testing.assert_close(*results)


def test_entropy_is_logged_for_a_step_without_a_gradient(run):
    succeed("train", **run | {"reward_funcs": f"{REWARDS}:constant", "max_steps": 1}, beta=0)
    (metrics,) = metrics_of(run)
    logprobs = [value for one in completions_of(run) for value in one["sampler_logprobs"]]
    assert metrics["grad_norm"] == 0 and metrics["entropy"] == pytest.approx(-fmean(logprobs))
    assert 4.5 < metrics["entropy"] < math.log(270) + 0.3  # a random model is close to uniform


def test_the_bonus_raises_the_entropy_without_any_advantage(run):
    run |= {"reward_funcs": f"{REWARDS}:constant", "max_steps": 8, "learning_rate": 3e-3, "temperature": 0.3}
    succeed("train", **run, beta=0, entropy_coef=0.5, logprob_chunk_size=7)
    entropies = [-metrics["loss"] / 0.5 for metrics in metrics_of(run)]
    assert entropies[-1] > entropies[0] + 0.3


def test_the_mask_keeps_a_share_of_the_steps_tokens_whatever_the_micro_batches(run, tmp_path):
    run |= {"max_steps": 1, "top_entropy_quantile": 0.25, "max_completion_length": 12, "beta": 0}
    other = run | {"output_dir": tmp_path / "other", "per_device_train_batch_size": 1}
    succeed("train", **run)
    succeed("train", **other)
    assert metrics_of(run)[0]["grad_norm"] == pytest.approx(metrics_of(other)[0]["grad_norm"], rel=2e-4)
    signed = [one for one in completions_of(run) if one["advantage"]]
    assert all(
        set(one["token_advantages"]) <= {0, torch.tensor(one["advantage"]).item()} for one in signed
    )  # fp32
    assert 0.2 < fmean(bool(value) for one in signed for value in one["token_advantages"]) < 0.35


def test_gdpo_follows_its_formula_and_leaves_out_missing_rewards():
    nan = math.nan
    rewards = [[[1, 0.1], [0, 0.1], [0, 0.4]], [[0.1, nan], [0.1, 2], [0.1, 5]], [[0.1, 0.3]] * 3]
    first, second = ([(v - fmean(values)) / stdev(values) for v in values] for values in ([1, 0, 0], [1, 1, 4]))
    sums = [a + 0.5 * b for a, b in zip(first, second, strict=True)] + [0, -0.5 / 2**0.5, 0.5 / 2**0.5, 0, 0, 0]
    found = gdpo_advantages(torch.tensor(rewards, dtype=torch.float64), torch.tensor([1, 0.5]), eps=1e-12)
    assert found.flatten().tolist() == pytest.approx([value / stdev(sums) for value in sums], abs=1e-9)
    assert not found[2].any()


def test_gdpo_in_a_run_does_not_depend_on_the_scale_of_a_reward(run, tmp_path):
    def advantages(scale):
        file = tmp_path / f"scaled{scale}.py"
        file.write_text(f"def first(completion_ids, **_):\n    return [{scale} * i[0] for i in completion_ids]\n")
        own = run | {"output_dir": tmp_path / str(scale), "reward_funcs": [f"{REWARDS}:spread", f"{file}:first"]}
        succeed("train", **own | {"max_steps": 1}, adv_estimator="gdpo", beta=0)
        return [one["advantage"] for one in completions_of(own)]

    small = advantages(1)
    assert small == pytest.approx(advantages(1000), abs=1e-4) and stdev(small) == pytest.approx(1, abs=1e-3)
    assert command("config", adv_estimator="gdpo", use_kl_loss=False).error["code"] == "settings-conflict"
