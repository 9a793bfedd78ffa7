import pytest
import torch
from vlm_grpo.config.components import OptimizerConfig, ScheduleConfig
from vlm_grpo.core.findings import InputError
from vlm_grpo.distributed.optimizer import Optimizer
from vlm_grpo.training.learner.schedule import learning_rate_schedule

from tests.support.running import settings_of


def test_small_updates_add_up_under_bf16():
    weight = torch.nn.Parameter(torch.ones(4, 4, dtype=torch.bfloat16))
    optimizer = Optimizer({"w": weight}, OptimizerConfig.of(settings_of()))
    for _ in range(100):
        weight.sum().backward()
        assert optimizer.step(1e-4).share_changed == 1
    assert optimizer.masters["w"][0, 0].item() == pytest.approx(0.99, abs=1e-5)
    assert weight[0, 0] == torch.tensor(0.99).bfloat16()


def test_steps_equal_clipped_adamw_without_decay_on_biases():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    settings = settings_of(weight_decay=0.1, adam_beta1=0.8, adam_beta2=0.9, adam_epsilon=0.01, max_grad_norm=0.5)
    optimizer = Optimizer(dict(ours.named_parameters()), OptimizerConfig.of(settings))
    groups = [{"params": [theirs.weight], "weight_decay": 0.1}, {"params": [theirs.bias], "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, lr=0.1, betas=(0.8, 0.9), eps=0.01)
    for inputs in torch.randn(3, 5, 3):
        ours(inputs).square().sum().backward()
        theirs(inputs).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        adam.step()
        adam.zero_grad()
        assert optimizer.step(0.1).grad_norm == pytest.approx(norm.item())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_non_finite_gradient_changes_nothing_and_is_named():
    weights = {name: torch.nn.Parameter(torch.ones(2)) for name in "ab"}
    optimizer = Optimizer(weights, OptimizerConfig.of(settings_of()))
    (weights["a"].sum() + weights["b"].sum() * torch.inf).backward()
    update = optimizer.step(0.1)
    assert update.skipped and update.non_finite == ("b",)
    assert weights["a"].tolist() == [1, 1] and weights["a"].grad is None and optimizer.state() == {}


@pytest.mark.parametrize(
    ("values", "rates"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"lr_scheduler_type": "constant", "warmup_steps": 2}, [0, 0.5, 1, 1]),
        ({"warmup_ratio": 0.5}, [0, 0.5, 1, 0.5]),
        ({"lr_scheduler_type": "cosine"}, [1, 0.85355, 0.5, 0.14645]),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.5}},
            [1, 0.92678, 0.75, 0.57322],
        ),
    ],
)
def test_schedules(values, rates):
    schedule = learning_rate_schedule(ScheduleConfig.of(settings_of(learning_rate=1, **values)), total_steps=4)
    assert [schedule(step) for step in range(4)] == pytest.approx(rates, abs=1e-5)


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_keyword_that_the_schedule_lacks_is_refused(name):
    with pytest.raises(InputError, match="lr_scheduler_kwargs"):
        learning_rate_schedule(
            ScheduleConfig.of(settings_of(lr_scheduler_type=name, lr_scheduler_kwargs={"min_lr": 0.1})), 4
        )


def test_compensated_bf16_updates_follow_fp32_ones_in_less_memory():
    torch.manual_seed(0)
    start, gradients = torch.randn(64, 64).bfloat16(), (torch.randn(200, 64, 64) + 1).bfloat16()
    moves = {}
    for name in ("adamw", "adamw_bf16"):
        weight = torch.nn.Parameter(start.clone())
        optimizer = Optimizer(
            {"w": weight}, OptimizerConfig.of(settings_of(optim=name, max_grad_norm=0, weight_decay=0.1))
        )
        for gradient in gradients:
            (weight * gradient).sum().backward()
            optimizer.step(1e-4)
        state = optimizer.state()
        moves[name] = state.get("master/w", weight.float() + state.get("compensation/w", 0)) - start
    assert (moves["adamw_bf16"] - moves["adamw"]).norm() < 0.05 * moves["adamw"].norm()
    assert sum(tensor.nbytes for tensor in state.values()) // weight.numel() == 8


@pytest.mark.parametrize("optim", ["adamw", "adamw_bf16"])
def test_offloaded_moments_give_the_same_update(optim):
    results = []
    for offloads in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 8).bfloat16()
        settings = settings_of(optim=optim, offload_optimizer=offloads, weight_decay=0.1, max_grad_norm=0.1)
        optimizer = Optimizer(dict(model.named_parameters()), OptimizerConfig.of(settings))
        for _ in range(3):
            model(torch.randn(4, 8).bfloat16()).square().sum().backward()
            optimizer.step(0.01)
        results.append(optimizer.state() | model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)
