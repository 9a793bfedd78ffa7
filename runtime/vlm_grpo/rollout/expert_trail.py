"""The experts that the sampler's forward passes chose, sorted by prompt and by sequence."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from vlm_grpo.models.routing import Routing
from vlm_grpo.rollout.group import Group


class ExpertTrail:
    """Without routing replay it does nothing."""

    def __init__(self, routing: Routing | None) -> None:
        self._routing = routing
        self._prompts: list[Tensor] = []
        self._steps: defaultdict[int, list[Tensor]] = defaultdict(list)

    def after_prefill(self, lengths: list[int]) -> None:
        """On the plain path the further rows are copies of the first prompt, and are dropped."""
        if self._routing:
            self._prompts += [part.clone() for part in self._routing.take()[: sum(lengths)].split(lengths)]

    def after_step(self, sequences: Sequence[int]) -> None:
        if self._routing:
            for sequence, experts in zip(sequences, self._routing.take().split(1), strict=True):
                self._steps[sequence].append(experts)

    def attach(self, groups: Sequence[Group]) -> None:
        sequence = 0
        for group, prompt in zip(groups, self._prompts, strict=False):
            group.prompt_experts = prompt
            for completion in group.completions:
                completion.experts = torch.cat(
                    [prompt[:0], *self._steps[sequence][: len(completion.token_ids) - 1]]
                )
                sequence += 1
