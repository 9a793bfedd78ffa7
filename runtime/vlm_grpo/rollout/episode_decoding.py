"""The built-in sampler's turns, for one batch of episodes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.packing import Segment
from vlm_grpo.rollout.decode_cache import PromptRecorder
from vlm_grpo.rollout.decoding import PREFILL_TOKENS, Decoder, spans
from vlm_grpo.rollout.drawing import Draws
from vlm_grpo.rollout.episode_cache import ObservationPlan, Past, TurnCache
from vlm_grpo.rollout.expert_trail import ExpertTrail
from vlm_grpo.rollout.plays import Play


class CarriedTurns:
    """Every token passes through the model once, and a prompt once for its group."""

    def __init__(self, decoder: Decoder, parties: Sequence[Sequence[Play]], trail: ExpertTrail) -> None:
        self._decoder, self._policy, self._trail = decoder, decoder.policy, trail
        self._numbers = {play: number for number, play in enumerate(p for party in parties for p in party)}
        prompts = [party[0].group.prompt for party in parties]
        segments = [self._policy.segment(prompt) for prompt in prompts]
        self._axes = segments[0].prompt_positions.shape[:-1]
        self._prompts = PromptRecorder()
        self._prompt_states = decoder.prefill(prompts, segments, self._prompts, trail)
        self._pasts = {
            play: Past(index, int(segments[index].prompt_positions.max()) + 1)
            for index, party in enumerate(parties)
            for play in party
        }

    def take(self, plays: Sequence[Play], draws: Draws) -> None:
        self._pasts = {play: self._pasts[play] for play in plays}
        pasts, numbers = list(self._pasts.values()), [self._numbers[play] for play in plays]
        if plays[0].completion.token_ids:
            lengths = [len(play.completion.token_ids) - play.read for play in plays]
            states = [self._read(plays[span], lengths[span]) for span in spans(lengths, PREFILL_TOKENS)]
            logits = self._policy.head(torch.cat(states))
        else:
            logits = self._policy.head(self._prompt_states)[[past.prompt for past in pasts]]
        positions = torch.tensor([past.next_position - 1 for past in pasts], device=logits.device)
        cache = TurnCache(self._prompts, pasts, draws.completions, self._decoder.max_new_tokens)
        self._decoder.decode(
            logits,
            positions,
            self._axes,
            cache,
            draws,
            lambda rows: self._trail.after_step([numbers[r] for r in rows]),
        )
        for past, drawn in zip(pasts, draws.completions, strict=True):
            past.next_position += len(drawn.token_ids) - 1

    def _read(self, plays: Sequence[Play], lengths: list[int]) -> Tensor:
        """Run the plays' observations in one row."""
        pasts, segments = [self._pasts[play] for play in plays], []
        for play, past in zip(plays, pasts, strict=True):
            positions = past.next_position + self._policy.positions(play.unread, self._axes)
            segments.append(Segment(torch.tensor(play.completion.token_ids[play.read :]), positions))
            past.next_position = int(positions.max()) + 1
        pieces = [stretch for play in plays for stretch in play.unread if isinstance(stretch, Prompt)]
        row = self._policy.pack(segments)
        states = self._decoder.read(row, pieces, ObservationPlan(self._prompts, pasts, lengths, row.is_image))
        self._trail.after_observations([self._numbers[play] for play in plays], lengths)
        return states


class PlainTurns:
    """For one group. transformers' generate reads each episode from its start at every turn.

    Rows of unequal length would leave padding in the middle of a carried cache, which recurrent and
    sliding-window layers cannot skip.
    """

    def __init__(self, decoder: Decoder, parties: Sequence[Sequence[Play]], trail: ExpertTrail) -> None:
        self._decoder, self._trail = decoder, trail

    def take(self, plays: Sequence[Play], draws: Draws) -> None:
        policy, trail, group = self._decoder.policy, self._trail, plays[0].group
        members = [play.member for play in plays]

        def after_prefill() -> None:
            if plays[0].completion.token_ids:
                lengths = [len(play.completion.token_ids) - play.read for play in plays]
                trail.after_observations(members, lengths, padded=True)
            else:
                trail.after_prefill([len(group.prompt)])

        def after_step(rows: Sequence[int]) -> None:
            trail.after_step([None if draws.is_done(row) else members[row] for row in rows])

        rows = [[group.prompt, *group.stretches(play.completion)] for play in plays]
        inputs = policy.episode_inputs(rows, policy.features.get, pad_left=True)
        self._decoder.generate(inputs, draws, after_prefill, after_step)
