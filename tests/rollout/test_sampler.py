import pytest
import torch
from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.core.findings import RunError
from vlm_grpo.generation.builtin.sampling_state import SamplingState
from vlm_grpo.generation.sampler import Request
from vlm_grpo.models.distribution import TokenDistribution

from tests.support.running import Parts, settings_of
from tests.support.tiny_models import EXTRA_END_TOKENS

FAMILIES = ["idefics3", "qwen2_5_vl"]


def tokens(groups):
    return [[completion.token_ids for completion in group.completions] for group in groups]


def favour(parts, token_ids):
    def boost(_module, _inputs, logits):
        logits[..., token_ids] += 50

    parts.policy.head.register_forward_hook(boost)


@pytest.mark.parametrize("family", FAMILIES)
def test_batching_and_the_plain_path_do_not_change_the_samples(tiny, mixed, family):
    parts = Parts(tiny(family), mixed)
    together = tokens(parts.sample())
    assert tokens(parts.sample([4, 1])) == [together[4], together[1]]
    assert tokens(Parts(tiny(family), mixed, sampling_batch_size=1).sample()) == together
    assert tokens(Parts(tiny(family), mixed, share_prompt=False).sample()) == together
    assert tokens(parts.sample(step=1)) != together


def test_replies_that_outgrow_the_cache_and_end_one_by_one(tiny, mixed):
    values = {"min_completion_length": 60, "max_completion_length": 90, "num_generations": 3}
    fast = tokens(Parts(tiny("qwen2_5_vl"), mixed, **values).sample([0, 2]))
    assert max(len(reply) for group in fast for reply in group) > 66
    assert fast == tokens(Parts(tiny("qwen2_5_vl"), mixed, share_prompt=False, **values).sample([0, 2]))


@pytest.mark.parametrize("share_prompt", [True, False])
def test_the_checkpoints_top_k_of_1_is_not_used(tiny, mixed, share_prompt):
    parts = Parts(tiny("qwen2_5_vl"), mixed, share_prompt=share_prompt)
    (group,) = tokens(parts.sample([1]))
    assert len({tuple(reply) for reply in group}) == 4
    assert parts.policy.model.generation_config.top_k == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_placeholders_are_never_sampled_even_when_they_are_likeliest(tiny, mixed, family):
    parts = Parts(tiny(family), mixed, beta=0)
    placeholders = parts.policy.distribution.placeholder_ids
    assert parts.policy.model.config.image_token_id in placeholders
    favour(parts, list(placeholders))
    groups = parts.sample()
    assert not {token for group in tokens(groups) for reply in group for token in reply} & set(placeholders)
    assert parts.gradients(groups)[0]["sampler_gap"] < 1e-5


@pytest.mark.parametrize("end", ["<end_of_utterance>", "<|im_end|>", EXTRA_END_TOKENS[3]])
def test_a_reply_ends_on_any_end_token_but_not_before_its_minimum(tiny, mixed, end):
    parts = Parts(tiny("idefics3"), mixed, min_completion_length=2)
    token = parts.encoder.tokenizer.convert_tokens_to_ids(end) if isinstance(end, str) else end
    favour(parts, [token])
    for completion in parts.sample([1])[0].completions:
        assert completion.finished and completion.token_ids[2:] == [token]
        assert completion.text == parts.encoder.reply_text(completion.token_ids[:2])


def draw_many(probabilities, count=4000, seed=(0,), **values):
    distribution = TokenDistribution(values.get("temperature", 1.0), (), (0,))
    state = SamplingState([Request(None, count, seed)], distribution, SamplingConfig.of(settings_of(**values)), 0)
    drawn = state.draw(torch.tensor(probabilities).log().expand(count, -1), range(count))
    return (torch.bincount(drawn, minlength=len(probabilities)) / count).tolist()


PROBABILITIES = [0.05, 0.3, 0.0, 0.15, 0.1, 0.0, 0.4]


@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p * p for p in PROBABILITIES]),
        ({"top_k": 2}, [0, 0.3, 0, 0, 0, 0, 0.4]),
        ({"top_p": 0.8}, [0, 0.3, 0, 0.15, 0, 0, 0.4]),
        ({"min_p": 0.2}, [0, 0.3, 0, 0.15, 0.1, 0, 0.4]),
    ],
)
def test_sampled_tokens_follow_the_distribution(values, weights):
    shares = draw_many(PROBABILITIES, **values)
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
    assert [share == 0 for share in shares] == [weight == 0 for weight in weights]


def test_greedy_takes_the_likeliest_token_not_the_likeliest_block():
    assert draw_many([0.3, 0.3, 0.4, 0.0], count=3, seed=None) == [0, 0, 1, 0]


def test_a_repetition_penalty_equals_transformers(tiny, mixed):
    parts = Parts(tiny("idefics3"), mixed, repetition_penalty=3.0, share_prompt=False)
    prompt = parts.prompts[1]
    (group,) = parts.sampler.sample([Request(prompt, 1, None)], 0)
    ends = list(parts.policy.distribution.end_ids)
    expected = parts.policy.model.generate(
        **prompt.inputs, do_sample=False, repetition_penalty=3.0, max_new_tokens=12, eos_token_id=ends
    )
    assert group.completions[0].token_ids == expected[0, len(prompt) :].tolist()


def test_non_finite_weights_are_reported_instead_of_sampled_from(tiny, mixed):
    parts = Parts(tiny("idefics3"), mixed)
    parts.policy.head.weight.data[5] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        parts.sample()
