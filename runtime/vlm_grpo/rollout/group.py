"""The record that passes from a sampler to the learner."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from vlm_grpo.models.encoding import EncodedMedia, Prompt
from vlm_grpo.rewards.scorer import Score


@dataclass
class Completion:
    """The lists run over the same tokens, which are the sampled ones and never a re-tokenised text."""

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
        return self.prompt.media


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]
