"""Sliding windows and bidirectional images on the shared-prompt path."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vlm_grpo.models.masks import AttentionPattern

from tests.support.running import Parts, assert_same_gradients


@given(
    st.lists(st.booleans(), min_size=1, max_size=12),
    st.integers(0, 4),
    st.none() | st.integers(1, 6),
    st.sampled_from(["causal", "later", "whole"]),
)
def test_the_mask_follows_its_definition(is_image, earlier, window, images):
    runs = [
        number if kind else None for number, (kind, run) in enumerate(itertools.groupby(is_image)) for _ in run
    ]
    runs = [None] * earlier + runs

    def sees(query, key):
        same_image = runs[query] is not None and runs[query] == runs[key]
        if same_image and (images == "whole" or (images == "later" and key > query)):
            return True
        return key <= query and (window is None or query - key < window)

    expected = [[sees(query, key) for key in range(len(runs))] for query in range(earlier, len(runs))]
    assert AttentionPattern(window, images).mask(torch.tensor(is_image), earlier).tolist() == expected


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_unified"])
@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.slow
def test_replies_longer_than_the_window_equal_the_plain_path(tiny, mixed, family, replay):
    values = {"min_completion_length": 26, "max_completion_length": 40, "num_generations": 2, "beta": 0}
    fast = Parts(tiny(family), mixed, replay_decoding=replay, per_device_train_batch_size=6, **values)
    plain = Parts(tiny(family), mixed, share_prompt=False, **values)
    assert fast.policy.shares_prompt and fast.policy.shares_media
    ours, theirs = fast.sample(range(3)), plain.sample(range(3))
    assert [[c.token_ids for c in group.completions] for group in ours] == [
        [c.token_ids for c in group.completions] for group in theirs
    ]
    losses, gradients = fast.gradients(ours)
    assert losses["sampler_gap"] < 1e-5
    assert_same_gradients(gradients, plain.gradients(theirs)[1])
