"""The built-in sampler's turns, for one batch of episodes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlm_grpo.generation.builtin.decode_cache import DecodeCache, PromptRecorder, key_dtype
from vlm_grpo.generation.builtin.decoder import PREFILL_TOKENS, Decoder, spans
from vlm_grpo.generation.builtin.routed_experts import ExpertRecorder
from vlm_grpo.generation.builtin.sampling_state import SamplingState
from vlm_grpo.generation.sampler import LiveEpisode
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.group import Completion
from vlm_grpo.models.masks import AttentionPattern, attend_causally, attend_masked
from vlm_grpo.models.packing import Segment
from vlm_grpo.models.recurrent import DeltaRule, RecurrentState


class CachedTurns:
    """Keeps the KV cache between turns. The model reads each token once, and each prompt once per group."""

    def __init__(
        self, decoder: Decoder, episode_groups: Sequence[Sequence[LiveEpisode]], expert_recorder: ExpertRecorder
    ) -> None:
        self._decoder, self._policy, self._expert_recorder = decoder, decoder.policy, expert_recorder
        self._numbers = {episode: number for number, episode in enumerate(itertools.chain(*episode_groups))}
        prompts = [members[0].group.prompt for members in episode_groups]
        segments = [self._policy.segment(prompt) for prompt in prompts]
        self._axes = segments[0].prompt_positions.shape[:-1]
        self._prompts = PromptRecorder()
        self._prompt_states = decoder.prefill(prompts, segments, self._prompts, expert_recorder)
        self._pasts = {
            episode: Past(index, int(segments[index].prompt_positions.max()) + 1)
            for index, members in enumerate(episode_groups)
            for episode in members
        }

    def take(self, episodes: Sequence[LiveEpisode], state: SamplingState) -> int:
        """Samples one turn of each episode, and returns the number of decoding passes."""
        self._pasts = {episode: self._pasts[episode] for episode in episodes}
        pasts, numbers = list(self._pasts.values()), [self._numbers[episode] for episode in episodes]
        if episodes[0].completion.token_ids:
            lengths = [len(episode.completion.token_ids) - episode.tokens_read for episode in episodes]
            states = [self._read(episodes[span], lengths[span]) for span in spans(lengths, PREFILL_TOKENS)]
            logits = self._policy.head(torch.cat(states))
        else:
            logits = self._policy.head(self._prompt_states)[[past.prompt for past in pasts]]
        positions = torch.tensor([past.next_position - 1 for past in pasts], device=logits.device)
        cache = TurnCache(self._prompts, pasts, state.completions, logits.device)
        batch = self._decoder.new_batch(self._axes, cache, state)
        batch.start(cache.sequences, logits, positions)
        with self._policy.decoding(self._decoder.report):
            self._decoder.decode(batch, lambda rows: self._expert_recorder.after_step([numbers[r] for r in rows]))
        for past, drawn in zip(pasts, state.completions, strict=True):
            past.next_position += len(drawn.token_ids) - 1
        return batch.passes

    def _read(self, episodes: Sequence[LiveEpisode], lengths: list[int]) -> Tensor:
        """Run the model on the episodes' observations, packed into one row."""
        pasts, segments = [self._pasts[episode] for episode in episodes], []
        for episode, past in zip(episodes, pasts, strict=True):
            positions = past.next_position + self._policy.positions(episode.unread, self._axes)
            segments.append(Segment(torch.tensor(episode.completion.token_ids[episode.tokens_read :]), positions))
            past.next_position = int(positions.max()) + 1
        pieces = [part for episode in episodes for part in episode.unread if isinstance(part, Prompt)]
        row = self._policy.pack(segments)
        states = self._decoder.read(row, pieces, ObservationPlan(self._prompts, pasts, lengths, row.is_image))
        self._expert_recorder.after_observations([self._numbers[episode] for episode in episodes], lengths)
        return states


class PlainTurns:
    """For one group. transformers' generate reads each episode from its start at every turn.

    Rows of unequal length would leave padding in the middle of a carried cache, which recurrent and
    sliding-window layers cannot skip.
    """

    def __init__(
        self, decoder: Decoder, episode_groups: Sequence[Sequence[LiveEpisode]], expert_recorder: ExpertRecorder
    ) -> None:
        self._decoder, self._expert_recorder = decoder, expert_recorder

    def take(self, episodes: Sequence[LiveEpisode], state: SamplingState) -> int:
        policy, expert_recorder, group = self._decoder.policy, self._expert_recorder, episodes[0].group
        members = [episode.member for episode in episodes]

        def after_prefill() -> None:
            if episodes[0].completion.token_ids:
                lengths = [len(episode.completion.token_ids) - episode.tokens_read for episode in episodes]
                expert_recorder.after_observations(members, lengths, padded=True)
            else:
                expert_recorder.after_prefill([len(group.prompt)])

        def after_step(rows: Sequence[int]) -> None:
            expert_recorder.after_step([None if state.is_done(row) else members[row] for row in rows])

        rows = [[group.prompt, *group.episode_parts(episode.completion)] for episode in episodes]
        inputs = policy.episode_inputs(rows, policy.features.get, pad_left=True)
        return self._decoder.generate(inputs, state, after_prefill, after_step)


# The KV cache that is kept between turns. It stores each prompt once, and each episode's tokens separately.


@dataclass
class Past:
    """What the cache holds of one episode, after its prompt."""

    prompt: int  # the index of its prompt in the PromptRecorder
    next_position: int
    own: dict[int, list[Tensor]] = field(default_factory=dict)  # keys and values, [kv heads, tokens, width]
    states: dict[int, RecurrentState] = field(default_factory=dict)  # empty until the first turn has ended

    def __len__(self) -> int:
        return next((keys.shape[1] for keys, _ in self.own.values()), 0)


@dataclass(frozen=True)
class ObservationPlan:
    """The attention plan of a row of observations. Each attends to its episode's past, and is added to it."""

    prompts: PromptRecorder
    pasts: Sequence[Past]
    lengths: list[int]
    is_image: Tensor  # of each token of the row, on the host

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, pattern: AttentionPattern
    ) -> Tensor:
        outputs = []
        parts = (tensor[0].split(self.lengths, dim=1) for tensor in (query, key, value))
        for past, is_image, queries, *new in zip(
            self.pasts, self.is_image.split(self.lengths), *parts, strict=True
        ):
            earlier = past.own.get(layer) or [tensor[:, :0] for tensor in new]
            past.own[layer] = [torch.cat([a.to(b.dtype), b], dim=1) for a, b in zip(earlier, new, strict=True)]
            keys, values = (
                torch.cat([kept[past.prompt].transpose(0, 1), own], dim=1)[None]
                for kept, own in zip(self.prompts.by_layer[layer], past.own[layer], strict=True)
            )
            if pattern.is_causal_for(keys.shape[2], bool(is_image.any())):
                attended = attend_causally(queries[None], keys, values, scale)
            else:
                mask = pattern.mask(is_image[None].to(keys.device), keys.shape[2] - len(is_image))
                attended = attend_masked(queries[None], keys, values, mask, scale)
            outputs.append(attended[0].transpose(0, 1))
        return torch.cat(outputs)[None]

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        outputs = []
        for past, own in zip(self.pasts, inputs.split(self.lengths, dim=1), strict=True):
            output, state = rule.run(own, past.states[layer], keeps_state=True)
            past.states[layer] = state._replace(window=state.window.clone())
            outputs.append(output)
        return torch.cat(outputs, dim=1)


class TurnCache(DecodeCache):
    """Decodes one turn. It takes over the pasts, and returns each past when its row ends."""

    def __init__(
        self, prompts: PromptRecorder, pasts: Sequence[Past], turns: Sequence[Completion], device: torch.device
    ) -> None:
        super().__init__(device)
        counts = {prompt: len(list(run)) for prompt, run in itertools.groupby(past.prompt for past in pasts)}
        self.add(prompts.of_prompts(list(counts)), list(counts.values()))
        self._pasts, self._turns, self._earlier = pasts, turns, [len(past) for past in pasts]
        for layer in list(pasts[0].own):
            rows = [
                [pad(tensor, (0, 0, 0, max(self._earlier) - length)) for tensor in past.own.pop(layer)]
                for past, length in zip(pasts, self._earlier, strict=True)
            ]
            keys, values = (torch.stack(tensors) for tensors in zip(*rows, strict=True))
            self._own[layer] = [keys.to(key_dtype(keys.dtype, device)), values]
        for layer in list(pasts[0].states):
            states = [past.states.pop(layer) for past in pasts]
            self._states[layer] = [torch.cat(parts) for parts in zip(*states, strict=True)]

    def earlier_tokens(self, sequence: int) -> int:
        return self._earlier[sequence]

    def keep(self, alive: Sequence[bool]) -> list[int]:
        for row, sequence in enumerate(self.sequences):
            if not alive[row]:
                past, length = (
                    self._pasts[sequence],
                    self._earlier[sequence] + len(self._turns[sequence].token_ids) - 1,
                )
                past.own = {
                    layer: [tensor[row, :, :length].clone() for tensor in pair]
                    for layer, pair in self._own.items()
                }
                past.states = {
                    layer: RecurrentState(*(part[row : row + 1].clone() for part in parts))
                    for layer, parts in self._states.items()
                }
        return super().keep(alive)
