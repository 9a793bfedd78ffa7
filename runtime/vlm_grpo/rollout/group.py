"""The record that passes from a sampler to the learner."""

from dataclasses import dataclass, field

from vlm_grpo.models.encoding import Prompt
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
    advantage: float = 0.0
    # Set by the learner, and kept while the rollout serves further steps.
    reference_logprobs: list[float] | None = None
    old_logprobs: list[float] | None = None


@dataclass
class Group:
    prompt: Prompt
    completions: list[Completion]
