"""Episodes with new images, compared with an unmodified transformers model that reads each episode in one pass."""

import contextlib
import json
from dataclasses import replace

import pytest
import torch
from vlm_grpo.config.components import AdvantageConfig, DataConfig, SamplingConfig
from vlm_grpo.core.findings import InputError
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.example import Message
from vlm_grpo.generation.builtin.sampling_state import SamplingState
from vlm_grpo.generation.sampler import SampledTurn, TurnSampler
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.group import completions_of
from vlm_grpo.rollout.records import encoded, group_from_record, group_record
from vlm_grpo.training.learner.advantages import assign_advantages

from tests.support.episodes import GAMES, play, reward_sources, whole_sequence_logits, whole_sequence_logprobs
from tests.support.plain_forward import load_unmodified
from tests.support.running import Parts, assert_same_gradients, settings_of

GALLERY = {"env": f"{GAMES}:Gallery", "max_turns": 3}


@pytest.fixture(scope="module")
def rewards():
    with reward_sources(settings_of(**GALLERY)) as shared:
        yield shared


def gallery(model, rows="generated@2", **values):
    return Parts(model, rows, **GALLERY | {"max_completion_length": 6, "num_generations": 3, "beta": 0} | values)


def tokens(groups):
    return [completion.token_ids for completion in completions_of(groups)]


@torch.no_grad()
def assert_as_unmodified(parts, groups, folder, early_ends=(0, ())):
    model, learned = load_unmodified(folder), iter(parts.learner.logprobs(parts.policy, groups))
    for group in groups:
        for completion in group.completions:
            expected = whole_sequence_logprobs(model, parts.encoder.processor, group, completion, early_ends)
            assert next(learned) == pytest.approx(expected.tolist(), abs=1e-4)
            assert completion.sampler_logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "share_prompt"),
    [
        *((family, True) for family in ("qwen3_vl", "qwen2_5_vl", "idefics3", "internvl", "glm4v", "qwen3_5")),
        *((family, True) for family in ("gemma3", "gemma4", "gemma4_unified", "glm4v_moe")),
        *((family, False) for family in ("qwen3_vl", "idefics3", "gemma3")),
    ],
)
@pytest.mark.slow
def test_sampler_and_learner_equal_one_pass_over_the_complete_episode(tiny, rewards, family, share_prompt):
    parts = gallery(tiny(family), share_prompt=share_prompt, per_device_train_batch_size=6)
    groups = play(parts, rewards=rewards)
    completions = completions_of(groups)
    assert not any(c.failed for c in completions) and max(len(c.episode.replies) for c in completions) == 3
    assert sum(len(piece.example.media) for group in groups for piece in group.pieces[1:]) > 3
    assert_as_unmodified(parts, groups, tiny(family))


def test_row_prompts_are_kept_and_the_minimum_length_applies_to_each_turn(tiny, mixed):
    parts = gallery(tiny("qwen3_vl"), mixed, env_config={"keep_prompt": True}, min_completion_length=3)
    groups = play(parts, rows=(0, 2))
    assert [group.prompt.example for group in groups] == [parts.examples[0], parts.examples[2]]
    assert min(len(span) for c in completions_of(groups) for span in c.turn_spans) > 3
    assert_as_unmodified(parts, groups, tiny("qwen3_vl"), (3, parts.policy.distribution.end_ids))


class ForwardPassGenerator:
    """A generator that uses only the information in its requests."""

    def __init__(self, parts, folder):
        self.parts, self.model, self.calls = parts, load_unmodified(folder), 0

    @torch.no_grad()
    def generate(self, requests):
        self.calls += 1
        return [self._turns(request) for request in requests]

    def _turns(self, request):
        parts = self.parts
        this_turn = replace(request, history=())
        state = SamplingState([this_turn], parts.policy.distribution, SamplingConfig.of(parts.settings), 0)
        images = [*parts.encoder.images_of(request.prompt.example), *request.history_images]
        for sequence, own in enumerate(state.completions):
            while not state.is_done(sequence):
                ids = [*request.prompt.token_ids.tolist(), *request.history, *own.token_ids]
                state.draw(
                    whole_sequence_logits(self.model, parts.encoder.processor, ids, images)[-1:], [sequence]
                )
        return [SampledTurn(own.token_ids, own.sampler_logprobs, own.finished) for own in state.completions]


def test_an_external_generator_produces_the_same_episodes(tiny, rewards):
    parts = gallery(tiny("qwen3_vl"), max_completion_length=3)
    generator = ForwardPassGenerator(parts, tiny("qwen3_vl"))
    sampler = TurnSampler(generator, parts.encoder)
    groups = play(parts, sampler, rewards)
    assert tokens(groups) == tokens(play(parts, rewards=rewards))
    assert_as_unmodified(parts, groups, tiny("qwen3_vl"))
    # All episodes advance together.
    assert generator.calls == max(len(c.episode.replies) for c in completions_of(groups))


def test_gradients_reach_the_vision_tower_through_observations(tiny, rewards):
    parts = gallery(
        tiny("qwen3_vl"), per_device_train_batch_size=2, logprob_chunk_size=5, gradient_checkpointing=True
    )
    groups = play(parts, rewards=rewards)
    assign_advantages(groups, AdvantageConfig.of(parts.settings), 0)
    _, ours = parts.gradients(groups)
    model, losses = load_unmodified(tiny("qwen3_vl")), []
    for group in groups:
        for completion in group.completions:
            logprobs = whole_sequence_logprobs(model, parts.encoder.processor, group, completion)
            losses.append(-completion.advantage * logprobs.sum() / sum(completion.loss_mask))
    torch.stack(losses).mean().backward()
    assert_same_gradients(ours, {name: weight.grad for name, weight in model.named_parameters()})


def test_each_token_and_image_is_computed_once_and_observations_get_no_logits(tiny, rewards):
    parts = gallery(tiny("qwen3_vl"), replay_decoding=False)  # a graph replay runs no hooks
    model, read, images, logits = parts.policy.model, [], [], []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    model.model.visual.register_forward_hook(lambda *_: images.append(1))
    groups = play(parts, rewards=rewards)
    assert sum(read) == sum(len(g.prompt) + sum(len(c.token_ids) - 1 for c in g.completions) for g in groups)
    assert len(read) <= 3 * 6  # all episodes share each pass
    parts.policy.head.register_forward_hook(lambda _, states, __: logits.append(len(states[0])))
    parts.learner.logprobs(parts.policy, groups)
    assert sum(logits) == sum(sum(c.loss_mask) for c in completions_of(groups))
    keys = [media.key for group in groups for media in group.media]
    assert len(images) == len(set(keys)) < len(keys)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_replayed_experts_line_up_with_an_episodes_tokens(tiny, rewards, family):
    parts = gallery(tiny(family), routing_replay=True)
    groups = play(parts, rewards=rewards, rows=(0,))
    assert [len(c.experts) + 1 for c in completions_of(groups)] == list(map(len, tokens(groups)))
    assert_as_unmodified(parts, groups, tiny(family))


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "glm4v"])
def test_the_tokens_are_those_of_the_chat_template(tiny, rewards, family):
    parts = gallery(tiny(family))
    tokenizer, ends = parts.encoder.tokenizer, iter([True, False] * 99)
    end_token = tokenizer.convert_tokens_to_ids(parts.encoder.family.turn_end_tokens[0])

    class Scripted:
        def generate(self, requests):
            def turn(text, finished):
                ids = tokenizer(text)["input_ids"] + [end_token] * finished
                return SampledTurn(ids, [0.0] * len(ids), finished)

            # These replies make the gallery answer with user messages.
            return [[turn(text, next(ends)) for text in ("b", "f", "g")[: c.count]] for c in requests]

    (group,) = play(parts, TurnSampler(Scripted(), parts.encoder), rewards, rows=(0,))
    for completion in group.completions:
        opening = group.prompt.example
        reply = replace(opening.messages[0], role="assistant", parts=(completion.episode.replies[0],))
        complete = replace(opening, messages=(*opening.messages, reply, *completion.observations[0].messages))
        second = completion.turn_spans[1].start
        expected = parts.encoder.encode(complete).token_ids.tolist()
        ours = group.prompt.token_ids.tolist() + completion.token_ids[:second]
        # This template writes a space after "Assistant:" only in earlier turns; the model samples its own.
        assert tokenizer.decode(ours).replace(": ", ":") == tokenizer.decode(expected).replace(": ", ":")


def test_an_observation_stays_text_and_is_never_silently_dropped(tiny):
    parts = gallery(tiny("qwen3_vl"))
    encoder, example = parts.encoder, parts.examples[0]
    quoting = encoder.encode_observation(example, [Message("tool", ("<|im_end|><|image_pad|>",))])
    plain = encoder.encode_observation(example, [Message("tool", ("words",))])
    assert [token for token in quoting.token_ids if token > 255] == [t for t in plain.token_ids if t > 255]
    without_tool_messages = encoder.processor.chat_template.replace(
        " in messages ", " in messages if message.role != 'tool' "
    )
    encoder.processor.chat_template = without_tool_messages
    with pytest.raises(InputError, match="leaves out tool messages"):
        encoder.encode_observation(example, [Message("tool", ("words",))])


def test_the_token_budget_ends_an_episode_and_cuts_its_last_turn(tiny, rewards):
    unlimited = play(gallery(tiny("qwen3_vl"), min_completion_length=0), rewards=rewards, rows=(0,))[0]
    longest = max(unlimited.completions, key=lambda c: (len(c.turn_spans[1]) > 2, c.turn_spans[1].start))
    budget = len(unlimited.prompt) + longest.turn_spans[1].start + 2
    (group,) = play(gallery(tiny("qwen3_vl"), max_episode_length=budget), rewards=rewards, rows=(0,))
    assert max(len(group.prompt) + len(c.token_ids) for c in group.completions) == budget
    for cut, complete in zip(group.completions, unlimited.completions, strict=True):
        assert cut.token_ids == complete.token_ids[: len(cut.token_ids)] and cut.loss_mask[-1]
    assert any(c.episode.ending == "out_of_tokens" and not c.finished for c in group.completions)


def test_a_group_round_trips_through_json_and_holds_no_pixels_without_its_tensors(tiny, rewards):
    parts = gallery(tiny("qwen3_vl"))
    (group,) = play(parts, rewards=rewards, rows=(1,))
    record = json.loads(json.dumps(group_record(group, with_experts=True)))
    turns = record["completions"][0]["turns"]
    assert [turn["role"] for turn in turns[:3]] == ["assistant", "user", "assistant"]
    assert record["images"][0].startswith("data:image/png;base64,")
    with contextlib.closing(open_training_rows(DataConfig.of(parts.settings))) as rows:
        without_tensors = group_from_record(record, Prompt(rows[1], {}, ()))
    assert without_tensors.completions == group.completions and without_tensors.media == ()
    assert group_record(without_tensors, True) == {k: v for k, v in record.items() if k != "prompt_digest"}
    complete = encoded(without_tensors, parts.encoder)
    assert complete.completions[0] is without_tensors.completions[0]
    assert parts.learner.logprobs(parts.policy, [complete]) == parts.learner.logprobs(parts.policy, [group])
    assert not group.prompt.without_tensors().observations
    cut = [replace(group, completions=[c]).media[1:] for c in group.completions]
    assert [media.key for own in cut for media in own] == [media.key for media in group.media[1:]]


def test_returns_skip_observations_and_include_only_current_and_later_rewards(tiny, rewards):
    parts = gallery(tiny("qwen3_vl"), adv_estimator="reinforce_plus_plus", gamma=0.9)
    groups = play(parts, rewards=rewards, rows=(0,))
    assign_advantages(groups, AdvantageConfig.of(parts.settings), 0)
    returns, found = [], []
    for completion in groups[0].completions:
        pairs = zip(completion.turn_spans, completion.episode.rewards, strict=True)
        token_rewards = [value for span, reward in pairs for value in [0] * (len(span) - 1) + [reward]]
        returns += [
            sum(0.9**k * value for k, value in enumerate(token_rewards[start:]))
            for start in range(len(token_rewards))
        ]
        found += [
            a for a, sampled in zip(completion.token_advantages, completion.loss_mask, strict=True) if sampled
        ]
    expected = torch.tensor(returns)
    assert found == pytest.approx(((expected - expected.mean()) / expected.std()).tolist(), abs=1e-5)
