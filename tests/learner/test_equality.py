"""The fast path against transformers' own forward pass, on rows with zero, one and two images."""

import copy

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from tests.support.plain_forward import load_unmodified, plain_logprobs, plain_loss
from tests.support.running import Parts, assert_same_gradients

FAMILIES = ["idefics3", "qwen2_5_vl"]
MODES = {
    "frozen vision": {"freeze_vision_modules": True},
    "trainable vision": {},
    "lora": {"use_peft": True, "lora_r": 4},
    "lora on vision too": {"use_peft": True, "lora_r": 4, "lora_target_modules": "all-linear"},
}


def unmodified_copy(parts, folder):
    """An unmodified model with the policy's weights."""
    plain_model = load_unmodified(folder)
    if parts.policy.lora:
        get_peft_model(plain_model, copy.deepcopy(parts.policy.lora.peft_config["default"]))
    plain_model.load_state_dict(parts.policy.model.state_dict())
    for name, weight in plain_model.named_parameters():
        weight.requires_grad_(name in parts.policy.trainable())
    return plain_model.eval()


@pytest.mark.parametrize("checkpointing", [False, True], ids=["", "checkpointing"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", [*FAMILIES, pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_loss_and_gradients_equal_an_unmodified_forward_pass(tiny, mixed, family, mode, checkpointing):
    values = {"temperature": 0.7, "beta": 0.3, "per_device_train_batch_size": 8, "logprob_chunk_size": 16}
    parts = Parts(tiny(family), mixed, gradient_checkpointing=checkpointing, **values, **MODES[mode]).disturb()
    groups = parts.sample()
    assert {len(group.prompt.media) for group in groups} == {0, 1, 2}
    assert {1, 12} < {len(c.token_ids) for group in groups for c in group.completions}
    losses, gradients = parts.gradients(groups)

    plain_model, processor = unmodified_copy(parts, tiny(family)), hf.AutoProcessor.from_pretrained(tiny(family))
    expected = plain_loss(plain_model, load_unmodified(tiny(family)), processor, groups, beta=0.3, temperature=0.7)
    expected.backward()

    assert losses["kl"] > 1e-5
    assert losses["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(
        gradients, {name: w.grad for name, w in plain_model.named_parameters() if w.requires_grad}
    )
    assert parts.policy.trains_vision == (mode in ("trainable vision", "lora on vision too"))
    assert losses["sampler_gap"] < 1e-5


@pytest.mark.parametrize("share_prompt", [True, False])
@pytest.mark.parametrize("family", [*FAMILIES, "smolvlm", "qwen3_5"])
@pytest.mark.slow
def test_sampler_and_learner_logprobs_equal_the_plain_ones(tiny, mixed, family, share_prompt):
    parts = Parts(tiny(family), mixed, temperature=0.6, min_completion_length=3, share_prompt=share_prompt)
    groups = parts.sample()
    parts.gradients(groups)
    model, processor = load_unmodified(tiny(family)), hf.AutoProcessor.from_pretrained(tiny(family))
    for group in groups:
        for c in group.completions:
            ends = (3, parts.policy.distribution.end_ids)
            expected = plain_logprobs(model, processor, group.prompt.example, c.token_ids, 0.6, ends).tolist()
            assert c.sampler_logprobs == pytest.approx(expected, abs=2e-5)
            assert c.old_logprobs == pytest.approx(expected, abs=2e-5)
            assert c.reference_logprobs == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_any_micro_batch_size_and_the_plain_path_give_the_same_gradients(tiny, mixed, family, mode):
    def outcome(**values):
        parts = Parts(tiny(family), mixed, **MODES[mode], **values).disturb()
        return parts.gradients(parts.sample())

    losses, gradients = outcome(per_device_train_batch_size=24)
    for values in (
        {"per_device_train_batch_size": 1},
        {"per_device_train_batch_size": 3},
        {"share_prompt": False},
    ):
        other_losses, other_gradients = outcome(**values)
        assert other_losses["loss"] == pytest.approx(losses["loss"], rel=1e-4)
        assert_same_gradients(other_gradients, gradients)


def test_skipping_a_group_without_advantages_keeps_the_gradient(tiny, mixed):
    parts = Parts(tiny("qwen2_5_vl"), mixed, beta=0).disturb()
    groups = parts.sample()
    for completion in groups[1].completions + groups[2].completions:
        completion.advantage = 0.0
    _, gradients = parts.gradients(groups)
    plain_model, processor = unmodified_copy(parts, tiny("qwen2_5_vl")), parts.encoder.processor
    plain_loss(plain_model, plain_model, processor, groups, beta=0).backward()
    assert_same_gradients(gradients, {name: weight.grad for name, weight in plain_model.named_parameters()})


def test_the_second_step_on_a_rollout_is_clipped_against_the_first(tiny, mixed):
    parts = Parts(tiny("idefics3"), mixed, beta=0, num_iterations=2, epsilon=0.01, epsilon_high=0.03)
    groups = parts.sample()
    parts.gradients(groups)
    parts.learner.apply_gradients(1e-4)
    losses, gradients = parts.gradients(groups)

    plain_model, terms = unmodified_copy(parts, tiny("idefics3")), []
    for group in groups:
        for c in group.completions:
            logprobs = plain_logprobs(plain_model, parts.encoder.processor, group.prompt.example, c.token_ids)
            ratio = (logprobs - torch.tensor(c.old_logprobs)).exp()
            terms.append(-torch.min(ratio * c.advantage, ratio.clamp(0.99, 1.03) * c.advantage).mean())
    torch.stack(terms).mean().backward()
    assert 0 < losses["clip_ratio"] < 1
    assert_same_gradients(gradients, {name: weight.grad for name, weight in plain_model.named_parameters()})


@pytest.mark.gpu
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_agrees_with_the_cpu(tiny, mixed, family, bf16):
    on_gpu = Parts(tiny(family), mixed, use_cpu=False, bf16=bf16, gradient_checkpointing=True)
    groups = on_gpu.sample()
    fresh = copy.deepcopy(groups)
    losses, gradients = on_gpu.gradients(groups)
    _, expected = Parts(tiny(family), mixed).gradients(fresh)
    ours, theirs = (torch.cat([g.flatten().cpu() for g in side.values()]) for side in (gradients, expected))
    assert (ours - theirs).norm() / theirs.norm() < (0.1 if bf16 else 1e-4)
    assert losses["sampler_gap"] < (0.05 if bf16 else 1e-4)
