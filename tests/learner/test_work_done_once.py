"""The fast path must not repeat work. These tests count passes and tokens."""

import pytest
import torch

from tests.support.running import Parts

DISTINCT_IMAGES = 4


def record(module, what):
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.append(what(inputs, output)))
    return seen


def passes(model):
    return record(model.model.visual, lambda *_: torch.is_grad_enabled())


def tokens(model):
    return record(model.get_input_embeddings(), lambda inputs, _: inputs[0].numel())


def step(parts, number):
    parts.gradients(parts.sample(step=number))
    parts.learner.apply_gradients(1e-3)
    parts.learner.end_rollout()


@pytest.mark.parametrize(("cache_mb", "rounds"), [(64, 1), (0, 2)])
def test_frozen_vision_encodes_each_image_once(tiny, mixed, cache_mb, rounds):
    parts = Parts(tiny("qwen2_5_vl"), mixed, freeze_vision_modules=True, vision_cache_mb=cache_mb)
    policy, reference = passes(parts.policy.model), passes(parts.learner.reference.model)
    step(parts, 0)
    step(parts, 1)
    assert (policy, reference) == ([False] * DISTINCT_IMAGES * rounds, [])


def test_trainable_vision_adds_one_gradient_pass_however_groups_are_split(tiny, mixed):
    parts = Parts(tiny("qwen2_5_vl"), mixed, per_device_train_batch_size=1)
    policy, reference = passes(parts.policy.model), passes(parts.learner.reference.model)
    step(parts, 0)
    step(parts, 1)
    assert policy == ([False] * DISTINCT_IMAGES + [True] * DISTINCT_IMAGES) * 2
    assert reference == [False] * DISTINCT_IMAGES


def test_the_feature_cache_keeps_to_its_size(tiny, mixed):
    from vlm_grpo.models.features import FeatureStore

    parts = Parts(tiny("qwen2_5_vl"), mixed)
    store = FeatureStore(parts.policy.runner, cache_bytes=2500)
    for prompt in parts.prompts:
        for media in prompt.media:
            store.get(media)
        store.end_batch()
        assert store.cached_bytes <= 2500
    assert store.cached_bytes > 0


@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_pass_runs_each_prompt_once_and_no_finished_sequence(tiny, mixed, checkpointing):
    parts = Parts(tiny("qwen2_5_vl"), mixed, gradient_checkpointing=checkpointing, replay_decoding=False)
    policy, reference = tokens(parts.policy.model), tokens(parts.learner.reference.model)
    layer_runs = []
    parts.policy.model.model.language_model.layers[0].mlp.register_forward_pre_hook(
        lambda *_: layer_runs.append(1)
    )
    groups = parts.sample()
    once = sum(len(g.prompt) + sum(len(c.token_ids) - 1 for c in g.completions) for g in groups)
    assert sum(policy) == once
    layer_runs.clear()
    parts.gradients(groups)
    assert (sum(policy), sum(reference)) == (2 * once, once)  # shows that old log-probs need no extra pass
    assert len(layer_runs) == len(groups) * (2 if checkpointing else 1)


def test_logits_exist_only_for_a_chunk_of_completion_tokens(tiny, mixed):
    parts = Parts(tiny("qwen2_5_vl"), mixed, beta=0, logprob_chunk_size=5, per_device_train_batch_size=24)
    groups = parts.sample()
    rows = record(parts.policy.head, lambda _, logits: logits.shape[:-1].numel())
    parts.gradients(groups)
    assert max(rows) == 5
    tokens = sum(len(c.token_ids) for g in groups for c in g.completions)
    assert sum(rows) == 2 * tokens - (tokens % 5 or 5)  # forward, then all but the last chunk again


def test_groups_without_advantages_cost_nothing_without_kl(tiny, mixed):
    parts = Parts(tiny("qwen2_5_vl"), mixed, beta=0)
    groups = parts.sample()
    for completion in (c for group in groups for c in group.completions):
        completion.advantage = 0.0
    seen = tokens(parts.policy.model)
    parts.gradients(groups)
    assert seen == []
    assert parts.learner.apply_gradients(1e-3).grad_norm == 0
