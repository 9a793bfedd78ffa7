import math

import pytest
import torch
from vlm_grpo.algorithms.advantages import grpo_advantages
from vlm_grpo.algorithms.losses import clipped_policy_loss, k3_kl


def test_advantages_use_the_sample_deviation():
    advantages = grpo_advantages(torch.tensor([[1.0, 0.0, 0.0, 0.0]]))
    assert advantages[0].tolist() == pytest.approx([0.75 / 0.5001, *[-0.25 / 0.5001] * 3])


def test_equal_rewards_give_exactly_no_advantage():
    assert not grpo_advantages(torch.full((1, 7), 0.1, dtype=torch.float64)).any()


def test_the_clip_removes_only_gradients_that_push_further_out():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.25]).log().requires_grad_()
    advantages = torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0])
    losses, clipped = clipped_policy_loss(logprobs, torch.zeros(5), advantages, 0.2, 0.28)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.28, 1.5, -0.5, 0.8, -1.25])
    assert clipped.tolist() == [True, False, False, True, False]
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -1.25])


def test_kl_is_k3_and_stays_finite():
    values = k3_kl(torch.tensor([-1.0, -2.0, -500.0]), torch.tensor([-1.0, -1.0, 0.0]))
    assert values[:2].tolist() == pytest.approx([0, math.e - 2])
    assert values.isfinite().all()
