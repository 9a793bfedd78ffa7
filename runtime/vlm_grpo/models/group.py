"""The records that a sampler passes to the learner."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from vlm_grpo.data.example import Message
from vlm_grpo.envs.pool import Ending
from vlm_grpo.models.encoding import EncodedMedia, EpisodePart, Prompt
from vlm_grpo.rewards.scorer import Score


@dataclass(frozen=True)
class Observation:
    # The index of the observation's first token in the completion. That token closes the preceding reply, and
    # may have been sampled.
    start: int
    messages: tuple[Message, ...]


@dataclass
class Episode:
    """There is one observation between consecutive replies.

    The observations' tensors are stored in the group's prompt.
    """

    replies: list[str] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # one per reply
    ending: Ending = "done"
    problem: str | None = None  # why the episode failed


class TokenSummary(NamedTuple):
    """What the metrics and the load balancing need to know about a reply's tokens."""

    length: int
    sampled: int  # how many are not of an observation
    logprob_sum: float  # of the sampled tokens
    digest: int  # equal for equal replies


@dataclass
class Completion:
    """The per-token lists all cover the same tokens: the sampled tokens and those of any observations.

    The sampled tokens are never obtained by tokenising text again.
    """

    token_ids: list[int]
    loss_mask: list[bool]
    sampler_logprobs: list[float]
    finished: bool  # False if the reply was cut off at the length limit
    policy_version: int  # how many steps the weights had been trained when they sampled this reply
    text: str = ""
    score: Score = field(default_factory=Score)
    # With routing replay: [all tokens but the last, MoE layers, experts per token].
    experts: Tensor | None = None
    # With max_staleness: the policy version that sampled each token. `policy_version` is the oldest of them.
    token_versions: list[int] | None = None
    # The fields below are set before the update, and are kept while later steps reuse the rollout.
    advantage: float = 0.0
    token_advantages: list[float] | None = None  # set only if the advantage differs between tokens
    loss_weights: list[float] | None = None  # importance weights; 0 leaves a token out
    reference_logprobs: list[float] | None = None
    old_logprobs: list[float] | None = None
    teacher_logprobs: list[float] | None = None
    episode: Episode | None = None

    @cached_property
    def summary(self) -> TokenSummary:
        """For a reply whose sampling has ended. Other ranks than the owner have only this, and no tokens."""
        logprob_sum = math.fsum(itertools.compress(self.sampler_logprobs, self.loss_mask))
        digest = hash(tuple(self.token_ids)) % 2**40  # the hash of integers is the same in every process
        return TokenSummary(len(self.token_ids), self.loss_mask.count(True), logprob_sum, digest)

    @property
    def length(self) -> int:
        return len(self.token_ids) or self.summary.length

    @property
    def observations(self) -> list[Observation]:
        return self.episode.observations if self.episode else []

    @property
    def failed(self) -> bool:
        """Whether the environment failed. If so, the reward says nothing about the quality of the replies."""
        return self.episode is not None and self.episode.problem is not None

    @property
    def has_reward(self) -> bool:
        """Without a reward, a reply gets no advantage and is left out of its group's baseline and of the loss."""
        return not (self.failed or self.score.unscored)

    @property
    def turn_spans(self) -> list[range]:
        """The range of token indices of each reply."""
        if not self.observations:
            return [range(len(self.token_ids))]
        spans, start = [], 0
        for sampled, run in itertools.groupby(self.loss_mask):
            stop = start + len(list(run))
            spans += [range(start, stop)] if sampled else []
            start = stop
        return spans

    @property
    def positions_in_turn(self) -> list[int]:
        """Each token's position in its reply, or -1 for a token of an observation."""
        places = [-1] * len(self.token_ids)
        for span in self.turn_spans:
            places[span.start : span.stop] = range(len(span))
        return places

    @property
    def weights(self) -> list[float]:
        return self.loss_weights or list(map(float, self.loss_mask))

    @property
    def has_signal(self) -> bool:
        return any(self.token_advantages or [self.advantage]) and any(self.loss_weights or self.loss_mask)


@dataclass
class Group:
    prompt: Prompt
    completions: list[Completion]
    row: int | None = None  # the index among the run's rows
    greedy_reward: float | None = None  # ReMax's baseline
    prompt_experts: Tensor | None = None
    owner: int = 0  # the data rank that holds the tokens, and computes whatever needs them

    @property
    def media(self) -> tuple[EncodedMedia, ...]:
        """All images and videos that a pass over the group sends to the vision modules."""
        return tuple(media for piece in self.pieces for media in piece.media)

    @property
    def pieces(self) -> list[Prompt]:
        """The prompt, then each completion's observations.

        Before `records.encoded` has run, this is only the prompt.
        """
        encoded = self.prompt.observations
        seen = [one for completion in self.completions for one in completion.observations if encoded]
        return [self.prompt, *(encoded[observation.messages] for observation in seen)]

    def episode_parts(self, completion: Completion, start: int = 0, stop: int | None = None) -> list[EpisodePart]:
        """The completion from `start` to `stop`, split into parts. Neither index may be inside an observation."""
        parts: list[EpisodePart] = []
        for observation in completion.observations:
            if observation.start >= start:
                piece = self.prompt.observations[observation.messages]
                parts += [completion.token_ids[start : observation.start], piece]
                start = observation.start + len(piece)
        return [part for part in (*parts, completion.token_ids[start:stop]) if len(part)]


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]


# Groups or parts of groups. Each part carries its prompt once.
MicroBatch = list[Group]
