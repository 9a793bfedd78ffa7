"""The built-in sampler's turns, for one batch of episodes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlm_grpo.generation.builtin.decode_cache import DecodeCache, PromptRecorder
from vlm_grpo.generation.builtin.decoder import PREFILL_TOKENS, Decoder, spans
from vlm_grpo.generation.builtin.routed_experts import ExpertRecorder
from vlm_grpo.generation.builtin.sampling_state import SamplingState
from vlm_grpo.generation.sampler import LiveEpisode
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.group import Completion
from vlm_grpo.models.masks import AttentionPattern, attend_causally, attend_masked
from vlm_grpo.models.packing import Segment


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

    def take(self, episodes: Sequence[LiveEpisode], state: SamplingState) -> None:
        self._pasts = {episode: self._pasts[episode] for episode in episodes}
        pasts, numbers = list(self._pasts.values()), [self._numbers[episode] for episode in episodes]
        if episodes[0].completion.token_ids:
            lengths = [len(episode.completion.token_ids) - episode.tokens_read for episode in episodes]
            states = [self._read(episodes[span], lengths[span]) for span in spans(lengths, PREFILL_TOKENS)]
            logits = self._policy.head(torch.cat(states))
        else:
            logits = self._policy.head(self._prompt_states)[[past.prompt for past in pasts]]
        positions = torch.tensor([past.next_position - 1 for past in pasts], device=logits.device)
        cache = TurnCache(self._prompts, pasts, state.completions, self._decoder.max_new_tokens)
        self._decoder.decode(
            logits,
            positions,
            self._axes,
            cache,
            state,
            lambda rows: self._expert_recorder.after_step([numbers[r] for r in rows]),
        )
        for past, drawn in zip(pasts, state.completions, strict=True):
            past.next_position += len(drawn.token_ids) - 1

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

    def take(self, episodes: Sequence[LiveEpisode], state: SamplingState) -> None:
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
        self._decoder.generate(inputs, state, after_prefill, after_step)


# The KV cache that is kept between turns. It stores each prompt once, and each episode's tokens separately.


@dataclass
class Past:
    """The cached keys and values of one episode."""

    prompt: int  # the index of its prompt in the PromptRecorder
    next_position: int
    own: dict[int, list[Tensor]] = field(default_factory=dict)  # keys and values, [kv heads, tokens, width]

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


class TurnCache(DecodeCache):
    """Decodes one turn. It takes over the pasts, padded on the left, and returns each when its row ends."""

    def __init__(
        self, prompts: PromptRecorder, pasts: Sequence[Past], turns: Sequence[Completion], max_length: int
    ) -> None:
        counts = {prompt: len(list(run)) for prompt, run in itertools.groupby(past.prompt for past in pasts)}
        live = PromptRecorder()
        live.has_windows = prompts.has_windows
        for layer, (keys, values) in prompts.by_layer.items():
            live.by_layer[layer] = ([keys[prompt] for prompt in counts], [values[prompt] for prompt in counts])
        self._longest = longest = max(map(len, pasts))
        super().__init__(live, list(counts.values()), longest + max_length)
        self._pasts, self._turns, self._starts = pasts, turns, [longest - len(past) for past in pasts]
        self._length = self._capacity = longest
        self._gaps = torch.tensor(self._starts, device=self._device)
        for layer in list(pasts[0].own):
            rows = [
                [pad(tensor, (0, 0, gap, 0)) for tensor in past.own.pop(layer)]
                for past, gap in zip(pasts, self._starts, strict=True)
            ]
            own_keys, own_values = (torch.stack(tensors) for tensors in zip(*rows, strict=True))
            self._own[layer] = [own_keys.float(), own_values]

    def keep(self, alive: Sequence[bool]) -> list[int]:
        for row, sequence in enumerate(self.sequences):
            if not alive[row]:
                # In multi-step decode, the row may have been decoded past its end.
                used = slice(self._starts[sequence], self._longest + len(self._turns[sequence].token_ids) - 1)
                self._pasts[sequence].own = {
                    layer: [tensor[row, :, used].clone() for tensor in pair] for layer, pair in self._own.items()
                }
        return super().keep(alive)
