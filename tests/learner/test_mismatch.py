"""Features that reduce the gap between the sampler and the learner, or correct for it."""

import pytest
import torch
from vlm_grpo.config.components import AdvantageConfig
from vlm_grpo.models.group import completions_of
from vlm_grpo.models.routing import routers_of
from vlm_grpo.training.learner.advantages import assign_loss_weights
from vlm_grpo.training.learner.micro_batches import plan_micro_batches

from tests.support.plain_forward import load_unmodified, plain_logprobs
from tests.support.running import Parts, assert_same_gradients, command

MOE = ["qwen3_vl_moe", "qwen3_5_moe"]


@pytest.mark.parametrize("family", MOE)
@pytest.mark.slow
def test_replay_changes_nothing_when_the_routers_agree(tiny, mixed, family):
    values = {"gradient_checkpointing": True, "per_device_train_batch_size": 7, "sampling_batch_size": 8}
    replayed, not_replayed = (
        Parts(tiny(family), mixed, routing_replay=on, **values).disturb() for on in (True, False)
    )
    (losses, gradients), (expected_losses, expected) = (
        parts.gradients(parts.sample()) for parts in (replayed, not_replayed)
    )
    # shows that the reference chooses its own experts
    assert losses["kl"] == pytest.approx(expected_losses["kl"], rel=1e-4)
    assert_same_gradients(gradients, expected)
    assert all(gradient.any() for name, gradient in gradients.items() if name.endswith("mlp.gate.weight"))


@pytest.mark.parametrize("family", MOE)
def test_replay_makes_the_learner_use_the_samplers_experts(tiny, mixed, family):
    def choose_the_worst(_router, _inputs, output):
        scores, experts = output[0].topk(2, largest=False)
        return output[0], scores.softmax(-1), experts

    def gap(replay):
        parts = Parts(tiny(family), mixed, routing_replay=replay, beta=0)
        hooks = [
            router.register_forward_hook(choose_the_worst, prepend=True)
            for router in routers_of(parts.policy.model)
        ]
        groups = parts.sample()
        for hook in hooks:
            hook.remove()
        return parts.gradients(groups)[0]["sampler_gap"]

    assert gap(replay=True) < 1e-5 and gap(replay=False) > 1e-2


def test_replay_is_refused_for_a_dense_model(run):
    assert command("train", **run, routing_replay=True).error["code"] == "setting-unsupported"


@pytest.mark.parametrize("share_prompt", [True, False])
def test_an_fp32_head_follows_its_tied_weight(tiny, mixed, share_prompt):
    parts = Parts(tiny("qwen2_5_vl"), mixed, bf16=True, fp32_lm_head=True, share_prompt=share_prompt)
    head, dtypes = parts.policy.head, set()
    head.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype))
    parts.gradients(parts.sample([1]))
    parts.learner.apply_gradients(0.1)
    assert dtypes == {torch.float32} and head.weight is parts.policy.model.get_input_embeddings().weight
    with torch.no_grad():
        states = torch.randn(2, 64).bfloat16()
        torch.testing.assert_close(head(states), states.float() @ head.weight.float().T)


def test_rejected_tokens_are_left_out_of_the_loss_the_kl_and_the_token_count(tiny, mixed):
    values = {"rollout_is_threshold": [1.5, 0.5], "rollout_is_mode": "both", "rollout_is_mask_threshold": [3, 0.5]}
    parts = Parts(tiny("idefics3"), mixed, loss_avg_mode="token", kl_penalty="kl", beta=0.3, **values)
    groups, ratios = parts.sample(), torch.tensor([1.0, 2.0, 4.0, 0.8] * 3)
    for c in completions_of(groups):
        c.sampler_logprobs = (torch.tensor(c.sampler_logprobs) - ratios[: len(c.token_ids)].log()).tolist()
    parts.learner.score_with_old_policy(groups)
    assert 0 < assign_loss_weights(groups, AdvantageConfig.of(parts.settings))["rollout_is/masked_fraction"] < 0.3
    _, gradients = parts.gradients(groups)

    model, terms = load_unmodified(tiny("idefics3")), []
    for group in groups:
        for c in group.completions:
            logprobs = plain_logprobs(model, parts.encoder.processor, group.prompt.example, c.token_ids)
            own = ratios[: len(logprobs)]
            terms.append(((0.3 - c.advantage * own.clamp(max=1.5)) * logprobs)[own < 3])
    torch.cat(terms).mean().backward()
    assert_same_gradients(gradients, {name: weight.grad for name, weight in model.named_parameters()})


@pytest.mark.parametrize("budget", [85, 120, 400])
def test_micro_batches_keep_the_token_budget_and_every_completion(tiny, mixed, budget):
    groups = Parts(tiny("qwen2_5_vl"), mixed).sample()
    batches = plan_micro_batches(groups, 99, budget, shares_prompt=True)
    sizes = [
        sum(len(g.prompt) + sum(len(c.token_ids) - 1 for c in g.completions) for g in batch) for batch in batches
    ]
    assert max(sizes) <= budget and [c for batch in batches for c in completions_of(batch)] == completions_of(
        groups
    )
