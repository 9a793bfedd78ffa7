"""A sampler on an outside engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.example import Example
from vlm_grpo.models.encoding import PROBE, Encoder
from vlm_grpo.rollout.drawing import Request
from vlm_grpo.rollout.group import Completion, Group
from vlm_grpo.rollout.plays import Advance, Play, turn_requests
from vlm_grpo.rollout.turns import Context, Turn, TurnEngine


@dataclass(frozen=True)
class EngineSampler:
    engine: TurnEngine
    encoder: Encoder
    settings: Settings

    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]:
        limit = self.settings.max_completion_length
        answers = self.engine.generate([Context(r.prompt, r.count, r.seed, limit) for r in requests])
        groups = []
        for request, turns in zip(requests, answers, strict=True):
            length, experts = len(request.prompt), turns[0].experts
            group = Group(request.prompt, [self._completion(turn, length, policy_version) for turn in turns])
            group.prompt_experts = None if experts is None else experts[:length]
            groups.append(group)
        return groups

    def play(self, parties: Sequence[Sequence[Play]], advance: Advance) -> None:
        """The engine's prefix cache carries an episode from turn to turn."""
        live = [play for party in parties for play in party]
        images_of = cache(lambda messages: self.encoder.images_of(Example(messages, "", "", PROBE)))
        while live:
            contexts = []
            for play, request in turn_requests(live):
                images = tuple(
                    image for seen in play.completion.observations for image in images_of(seen.messages)
                )
                contexts.append(
                    Context(request.prompt, request.count, request.seed, play.room, request.history, images)
                )
            turns = [turn for answers in self.engine.generate(contexts) for turn in answers]
            for play, turn in zip(live, turns, strict=True):
                if turn.experts is not None:
                    _extend_experts(play, turn.experts)
            live = advance(live, turns)

    def _completion(self, turn: Turn, prompt_length: int, version: int) -> Completion:
        text = self.encoder.reply_text(turn.token_ids)
        experts = None if turn.experts is None else turn.experts[prompt_length:]
        mask = [True] * len(turn.token_ids)
        return Completion(turn.token_ids, mask, turn.logprobs, turn.finished, version, text, experts=experts)


def _extend_experts(play: Play, experts: Tensor) -> None:
    """Each token keeps the experts of the turn that first read it."""
    group, completion, length = play.group, play.completion, len(play.group.prompt)
    if group.prompt_experts is None:
        group.prompt_experts = experts[:length]
    known = experts[:0] if completion.experts is None else completion.experts
    completion.experts = torch.cat([known, experts[length + len(known) :]])
