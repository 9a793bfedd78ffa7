import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vlm_grpo import easyr1

from tests.support.running import ROOT

EXPECTED = json.loads((ROOT / "tests/fixtures/easyr1_algorithms.json").read_text())


@pytest.fixture
def inputs():
    convert = {"index": np.array}
    return {
        k: convert.get(k, torch.tensor)(v) if isinstance(v, list) else v for k, v in EXPECTED["inputs"].items()
    }


def assert_close(tensor, expected):
    torch.testing.assert_close(tensor, torch.tensor(expected), atol=5e-6, rtol=1e-5)


@pytest.mark.parametrize("name", EXPECTED["advantages"])
def test_advantages(inputs, name):
    advantages, _ = easyr1.compute_advantage_return(easyr1.AdvantageEstimator(name), **inputs)
    assert_close(advantages, EXPECTED["advantages"][name])


@pytest.mark.parametrize("name", EXPECTED["kl"])
def test_kl(inputs, name):
    assert_close(easyr1.compute_kl(inputs["log_probs"], inputs["ref_log_probs"], name), EXPECTED["kl"][name])


@pytest.mark.parametrize("case", EXPECTED["policy_loss"])
def test_policy_losses_and_their_gradients(inputs, case):
    loss_type, mode = case.split("/")
    inputs["log_probs"].requires_grad_()
    loss, metrics = easyr1.compute_policy_loss(**inputs, loss_type=loss_type, loss_avg_mode=mode)
    loss.backward()
    assert_close(loss, EXPECTED["policy_loss"][case]["loss"])
    assert_close(inputs["log_probs"].grad, EXPECTED["policy_loss"][case]["grad_log_probs"])
    assert ("pg_clipfrac_higher" in metrics) == (loss_type not in ("cispo", "sapo"))


@pytest.mark.parametrize("mode", EXPECTED["value_loss"])
def test_value_loss(inputs, mode):
    arguments = [inputs[name] for name in ("vpreds", "returns", "values", "response_mask", "cliprange_value")]
    assert_close(easyr1.compute_value_loss(*arguments, mode)[0], EXPECTED["value_loss"][mode])


def test_remax_on_a_square_batch_where_easyr1_broadcasts_wrongly():
    rewards, mask = torch.tensor([[1.0, 0], [0, 3]]), torch.tensor([[1.0, 0], [1, 1]])
    arguments = {"token_level_rewards": rewards, "reward_baselines": torch.tensor([0.5, 1]), "response_mask": mask}
    advantages, returns = easyr1.compute_advantage_return("remax", **arguments)
    assert (advantages.tolist(), returns.tolist()) == ([[0.5, 0], [2, 2]], [[1, 0], [3, 3]])


def test_gae_with_lambda_1_returns_the_discounted_rewards(inputs):
    mask = inputs["response_mask"]
    _, returns = easyr1.compute_advantage_return("gae", **inputs, lam=1.0)
    _, discounted = easyr1.compute_advantage_return("reinforce_plus_plus", **inputs)
    torch.testing.assert_close(returns * mask, discounted * mask)


def test_mistakes_raise(inputs):
    with pytest.raises(ValueError, match="gpso"):
        easyr1.compute_policy_loss(**inputs, loss_type="gpso")
    with pytest.raises(AssertionError, match="two responses"):
        easyr1.compute_advantage_return("grpo", **inputs | {"index": list("aaabbc")})


def test_controllers():
    config = {"kl_coef": 0.1, "kl_target": 0.1, "kl_horizon": 100}
    fixed, adaptive = (
        easyr1.get_kl_controller(SimpleNamespace(kl_type=t, **config)) for t in ("fixed", "adaptive")
    )
    for controller in (fixed, adaptive):
        controller.update(current_kl=1, n_steps=50)
    assert (fixed.kl_coef, adaptive.kl_coef) == pytest.approx((0.1, 0.11))
