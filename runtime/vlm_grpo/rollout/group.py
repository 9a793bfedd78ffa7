"""The record that passes from a sampler to the learner."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from vlm_grpo.data.example import Message
from vlm_grpo.envs.pool import Ending
from vlm_grpo.models.encoding import EncodedMedia, Prompt, Stretch
from vlm_grpo.rewards.scorer import Score


@dataclass(frozen=True)
class Observation:
    start: int  # of its tokens in the completion. The first closes the reply before it, and may be a sampled one
    messages: tuple[Message, ...]


@dataclass
class Episode:
    """An observation lies between each two replies. Its tensors are with the group's prompt."""

    replies: list[str] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # one a reply
    ending: Ending = "done"
    problem: str | None = None  # why it failed


@dataclass
class Completion:
    """The lists run over the same tokens: the sampled ones, never a re-tokenised text, and any observations."""

    token_ids: list[int]
    loss_mask: list[bool]
    sampler_logprobs: list[float]
    finished: bool  # it ended by itself, not at the length limit
    policy_version: int  # steps taken by the weights that sampled it
    text: str = ""
    score: Score = field(default_factory=Score)
    # With routing replay: [all tokens but the last, MoE layers, experts a token].
    experts: Tensor | None = None
    # The rest is set on the way to the update, and kept while the rollout serves further steps.
    advantage: float = 0.0
    token_advantages: list[float] | None = None  # where they differ from token to token
    loss_weights: list[float] | None = None  # importance weights; 0 leaves a token out
    reference_logprobs: list[float] | None = None
    old_logprobs: list[float] | None = None
    episode: Episode | None = None

    @property
    def observations(self) -> list[Observation]:
        return self.episode.observations if self.episode else []

    @property
    def failed(self) -> bool:
        """Its environment did, so its reward says nothing about it."""
        return self.episode is not None and self.episode.problem is not None

    @property
    def has_reward(self) -> bool:
        """Without one it gets no advantage, and is left out of its group's baseline and of the loss."""
        return not (self.failed or self.score.unscored)

    @property
    def turn_spans(self) -> list[range]:
        """Where each reply lies among the tokens."""
        if not self.observations:
            return [range(len(self.token_ids))]
        spans, start = [], 0
        for sampled, run in itertools.groupby(self.loss_mask):
            stop = start + len(list(run))
            spans += [range(start, stop)] if sampled else []
            start = stop
        return spans

    @property
    def places_in_turn(self) -> list[int]:
        """Each token's place in its reply, and -1 in an observation."""
        places = [-1] * len(self.token_ids)
        for span in self.turn_spans:
            places[span.start : span.stop] = range(len(span))
        return places

    @property
    def weights(self) -> list[float]:
        return self.loss_weights or [float(counts) for counts in self.loss_mask]

    @property
    def has_signal(self) -> bool:
        return any(self.token_advantages or [self.advantage]) and any(self.weights)


@dataclass
class Group:
    prompt: Prompt
    completions: list[Completion]
    row: int | None = None  # its place among the run's rows
    greedy_reward: float | None = None  # ReMax's baseline
    prompt_experts: Tensor | None = None

    @property
    def media(self) -> tuple[EncodedMedia, ...]:
        """All that a pass over the group hands to the vision modules."""
        return tuple(media for piece in self.pieces for media in piece.media)

    @property
    def pieces(self) -> list[Prompt]:
        """The prompt, then each completion's observations. Until `records.encoded`, only the prompt."""
        encoded = self.prompt.observations
        seen = [one for completion in self.completions for one in completion.observations if encoded]
        return [self.prompt, *(encoded[observation.messages] for observation in seen)]

    def stretches(self, completion: Completion, start: int = 0, stop: int | None = None) -> list[Stretch]:
        """The completion's tokens between two places that lie in no observation."""
        stretches: list[Stretch] = []
        for observation in completion.observations:
            if observation.start >= start:
                piece = self.prompt.observations[observation.messages]
                stretches += [completion.token_ids[start : observation.start], piece]
                start = observation.start + len(piece)
        return [stretch for stretch in (*stretches, completion.token_ids[start:stop]) if len(stretch)]


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]
