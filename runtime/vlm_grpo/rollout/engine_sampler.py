"""A sampler on an outside engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlm_grpo.config.schema import Settings
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.rollout.drawing import Request
from vlm_grpo.rollout.group import Completion, Group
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

    def _completion(self, turn: Turn, prompt_length: int, version: int) -> Completion:
        text = self.encoder.reply_text(turn.token_ids[:-1] if turn.finished else turn.token_ids)
        experts = None if turn.experts is None else turn.experts[prompt_length:]
        mask = [True] * len(turn.token_ids)
        return Completion(turn.token_ids, mask, turn.logprobs, turn.finished, version, text, experts=experts)
