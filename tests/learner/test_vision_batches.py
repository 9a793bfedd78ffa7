"""Several images in one vision pass give the features and gradients of one image per pass."""

import pytest
import torch
from vlm_grpo.models.media_batches import patches_like_tokens, patches_per_pass

from tests.support.rows import video_rows
from tests.support.running import Parts, assert_same_gradients, exhaustive

ON_A_GPU = patches_per_pass(torch.device("cuda"))
BATCHING = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v", "idefics3", "smolvlm", "internvl"]
BATCHING += ["gemma3", "gemma4", "gemma4_unified"]


def media_of(parts):
    return [media for prompt in parts.prompts for media in prompt.media]


def passes_of(policy):
    """Records whether each vision pass has gradients, and the length of its features."""
    seen, encode = [], policy.runner.encode_media

    def recording(kind, inputs):
        features = encode(kind, inputs)
        seen.append((torch.is_grad_enabled(), len(features[0])))
        return features

    policy.runner.encode_media = recording
    return seen


def count_passes_with_equal_features(parts):
    store, media = parts.policy.features, media_of(parts)
    with torch.no_grad():
        alone = [store.encode(one) for one in media]
    store.max_patches, passes = ON_A_GPU, passes_of(parts.policy)
    store.prefetch(media, lambda: None)
    together = [store.get(one) for one in media]
    torch.testing.assert_close(together, alone, rtol=1e-5, atol=1e-5)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for one in together for tensor in one)
    return len(passes)


@pytest.mark.parametrize("family", BATCHING)
def test_all_images_share_one_pass(tiny, mixed, family):
    assert count_passes_with_equal_features(Parts(tiny(family), mixed, beta=0)) == 1


def test_videos_share_a_pass_that_has_no_image(tiny, tmp_path):
    assert count_passes_with_equal_features(Parts(tiny("qwen3_vl"), video_rows(tmp_path), beta=0)) == 2


def test_llava_onevision_gets_one_image_per_pass(tiny, mixed):
    parts = Parts(tiny("llava_onevision"), mixed, beta=0)
    assert count_passes_with_equal_features(parts) == len({media.key for media in media_of(parts)})


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        ("box_frame = 'unit'", 1),
        ("def encode_media(self, *a): return tuple(f - f.mean(0) for f in super().encode_media(*a))", 4),
        ("media_size = Base.media_size\n    def encode_media(self, *a): return super().encode_media(*a)", 1),
    ],
)
def test_a_users_own_encoding_gets_one_image_unless_the_class_defines_sizes(tiny, mixed, tmp_path, body, passes):
    imports = "from vlm_grpo.models.families.qwen import Qwen25VLFamily as Base\n"
    (tmp_path / "own.py").write_text(f"{imports}class Own(Base):\n    {body}\n")
    parts = Parts(tiny("qwen2_5_vl"), mixed, beta=0, model_adapter=str(tmp_path / "own.py"))
    assert count_passes_with_equal_features(parts) == passes


def test_only_a_single_image_exceeds_the_budget(tiny, mixed):
    parts = Parts(tiny("qwen2_5_vl"), mixed, beta=0)
    media = media_of(parts)
    patches = {one.key: len(one.inputs["pixel_values"]) for one in media}
    for budget in range(0, sum(patches[one.key] for one in media) + 4, 4):
        passes = parts.policy.features.plan(media, budget)
        assert sorted(id(one) for together in passes for one in together) == sorted(map(id, media))
        assert all(
            len(together) == 1 or sum(patches[one.key] for one in together) <= budget for together in passes
        )
    assert len(passes) == 1


@pytest.mark.parametrize(
    "family", ["qwen3_vl", "idefics3", *exhaustive("qwen2_5_vl", "glm4v", "gemma4", "internvl")]
)
def test_the_reference_and_the_backward_pass_share_passes(tiny, mixed, family):
    found = []
    for max_patches in (0, ON_A_GPU):
        parts = Parts(tiny(family), mixed, max_completion_length=4, per_device_train_batch_size=24).disturb()
        models = parts.policy, parts.learner.reference
        for model in models:
            model.features.max_patches = max_patches
        groups = parts.sample()
        parts.policy.features.weights_changed()
        policy, reference = map(passes_of, models)
        found.append(parts.gradients(groups))
        assert (len(policy), len(reference)) == ((2, 1) if max_patches else (8, 4))
    assert found[1][0] == pytest.approx(found[0][0], abs=1e-5)
    assert_same_gradients(found[1][1], found[0][1])


def test_a_small_micro_batch_limits_the_passes_with_gradients(tiny, mixed, monkeypatch):
    parts = Parts(tiny("qwen2_5_vl"), mixed, beta=0, max_completion_length=2, per_device_train_batch_size=1)
    store, budgets = parts.policy.features, []
    store.max_patches, plan, groups = ON_A_GPU, store.plan, parts.sample()
    monkeypatch.setattr(store, "plan", lambda media, budget: budgets.append(budget) or plan(media, budget))
    parts.gradients(groups)
    tokens = max(len(group.prompt) + len(one.token_ids) - 1 for group in groups for one in group.completions)
    assert budgets == [ON_A_GPU, patches_like_tokens(parts.policy.family, tokens)] and budgets[1] < ON_A_GPU
