"""The experts that the sampler's forward passes chose, sorted by prompt and by sequence."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from vlm_grpo.models.group import Group
from vlm_grpo.models.routing import Routing


class ExpertRecorder:
    """Does nothing unless routing replay is on."""

    def __init__(self, routing: Routing | None) -> None:
        self._routing = routing
        self._prompts: list[Tensor] = []
        self._steps: defaultdict[int, list[Tensor]] = defaultdict(list)

    def after_prefill(self, lengths: list[int]) -> None:
        """With transformers' generate, all rows after the first are copies of the same prompt, and are dropped."""
        if self._routing:
            self._prompts += [part.clone() for part in self._routing.take()[: sum(lengths)].split(lengths)]

    def after_step(self, sequences: Sequence[int | None]) -> None:
        """None stands for a row that has ended."""
        if self._routing:
            for sequence, experts in zip(sequences, self._routing.take().split(1), strict=True):
                if sequence is not None:
                    self._steps[sequence].append(experts)

    def after_observations(self, sequences: Sequence[int], lengths: list[int], padded: bool = False) -> None:
        """The observations were packed into one row. If `padded`, each was at the end of its own row instead."""
        if self._routing:
            experts = self._routing.take()
            parts = experts.chunk(len(lengths)) if padded else experts.split(lengths)
            for sequence, part, length in zip(sequences, parts, lengths, strict=True):
                self._steps[sequence].append(part[-length:].clone())

    def attach(self, groups: Sequence[Group]) -> None:
        sequence = 0
        for group, prompt in zip(groups, self._prompts, strict=False):
            group.prompt_experts = prompt
            for completion in group.completions:
                steps = torch.cat([prompt[:0], *self._steps[sequence]])
                completion.experts = steps[: len(completion.token_ids) - 1]
                sequence += 1
