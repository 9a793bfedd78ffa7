"""Expected values derived from the formulas. tests/easyr1 compares the same functions with EasyR1's values."""

import math

import pytest
import torch
from vlm_grpo.algorithms.advantages import centred_advantages, gae_advantages, grpo_advantages, rloo_advantages
from vlm_grpo.algorithms.importance import ImportanceOptions, importance_weights
from vlm_grpo.algorithms.kl import adapted_coefficient, kl_estimate
from vlm_grpo.algorithms.losses import LossOptions, policy_loss


def test_grpo_divides_by_the_sample_standard_deviation_and_dr_grpo_does_not():
    rewards = torch.tensor([[1.0, 0.0, 0.0, 0.0]])
    assert grpo_advantages(rewards)[0].tolist() == pytest.approx([0.75 / 0.5001, *[-0.25 / 0.5001] * 3])
    assert centred_advantages(rewards)[0].tolist() == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize("estimator", [grpo_advantages, centred_advantages, rloo_advantages])
def test_equal_rewards_give_exactly_no_advantage(estimator):
    assert not estimator(torch.full((1, 7), 0.1, dtype=torch.float64)).any()


def test_gae_skips_masked_tokens():
    rewards, values = torch.tensor([[0.0, 0, 1], [2, 0, 0]]), torch.tensor([[0.5, 9, 0.25], [1, 9, 9]])
    mask = torch.tensor([[1.0, 0, 1], [1, 0, 0]])
    advantages, returns = gae_advantages(rewards, values, mask, gamma=0.5, lam=0.8)
    # Last token: 1 - 0.25. First: (0.5 * 0.25 - 0.5) + 0.5 * 0.8 * 0.75. Second row: 2 - 1.
    raw = torch.tensor([-0.075, 0.75, 1.0])
    assert returns[mask.bool()].tolist() == pytest.approx([0.425, 1.0, 2.0])
    assert advantages[mask.bool()].tolist() == pytest.approx(((raw - raw.mean()) / raw.std()).tolist())


def test_clipping_removes_only_gradients_that_move_the_ratio_further_out_of_range():
    logprobs = torch.tensor([[1.5, 1.5, 0.5, 0.5, 1.25, 4.0]]).log().requires_grad_()
    advantages, options = torch.tensor([[1.0, -1, 1, -1, 1, -1]]), LossOptions(clip_high=0.28, clip_dual=3)
    tokens = policy_loss(logprobs, torch.zeros(1, 6), advantages, torch.ones(1, 6), options)
    tokens.losses.sum().backward()
    assert tokens.losses[0].tolist() == pytest.approx([-1.28, 1.5, -0.5, 0.8, -1.25, 3])
    assert (tokens.clipped[0].tolist(), tokens.dual_clipped[0, 5]) == (
        [True, False, False, True, False, False],
        True,
    )
    assert logprobs.grad[0].tolist() == pytest.approx([0, 1.5, -0.5, 0, -1.25, 0])


def test_sapo_is_sharper_for_negative_advantages():
    options = LossOptions("sapo", tau_positive=1, tau_negative=2)
    losses = policy_loss(
        torch.full((1, 2), 2.0).log(), torch.zeros(1, 2), torch.tensor([[1.0, -1]]), torch.ones(1, 2), options
    )
    assert losses.losses[0].tolist() == pytest.approx([-4 / (1 + math.exp(-1)), 2 / (1 + math.exp(-2))])


def test_kl_is_k3_and_stays_finite():
    pair = torch.tensor([-1.0, -2.0, -500.0]), torch.tensor([-1.0, -1.0, 0.0])
    assert kl_estimate(*pair, "k3")[:2].tolist() == pytest.approx([0, math.e - 2])
    assert kl_estimate(*pair, "k3").isfinite().all() and kl_estimate(*pair, "low_var_kl")[2] == 10


def test_an_adaptive_coefficient_moves_by_a_bounded_share():
    assert [adapted_coefficient(1, kl, 0.1, 500, 1000) for kl in (5, 0.11, 0)] == pytest.approx([1.1, 1.05, 0.9])
    assert adapted_coefficient(1, 0, 0.1, 10**6, 1000) > 0


RATIOS = [[4.0, 1.0, 99.0], [0.25, 0.5, 1.0]]  # the 99 is masked


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[2, 1, 0], [0.4, 0.5, 1]]),
        ({"mode": "mask"}, [[0, 1, 0], [0, 0.5, 1]]),
        ({"mode": "mask", "mask_threshold": (5, 0.3)}, [[4, 1, 0], [0, 0.5, 1]]),
        ({"mode": "both", "mask_threshold": (5, 0.3)}, [[2, 1, 0], [0, 0.5, 1]]),
        ({"level": "sequence", "threshold": (9, 0)}, [[4, 4, 0], [0.125] * 3]),
        ({"level": "geometric", "threshold": (9, 0)}, [[2, 2, 0], [0.5] * 3]),
        ({"veto_threshold": (3, 0)}, [[0, 0, 0], [0.4, 0.5, 1]]),
        ({"veto_threshold": (20, 0.3), "level": "geometric"}, [[2, 2, 0], [0, 0, 0]]),
    ],
)
def test_importance_weights(options, expected):
    mask, gap = torch.tensor([[1.0, 1, 0], [1, 1, 1]]), torch.tensor(RATIOS).log()
    weights = importance_weights(
        gap - 5, torch.full((2, 3), -5.0), mask, ImportanceOptions(**{"threshold": (2, 0.4)} | options)
    )
    torch.testing.assert_close(weights, torch.tensor(expected, dtype=torch.float32))
