"""Drawing the next token of many sequences, each from a random stream of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import RunError
from vlm_grpo.models.distribution import TokenDistribution
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.rollout.group import Completion


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    count: int
    # With the sample's number, this seeds each completion. None decodes greedily.
    seed: tuple[int, ...] | None
    # Within an episode: the tokens after the prompt, and the room that is left for this turn.
    history: tuple[int, ...] = ()
    max_tokens: int | None = None


class Draws:
    """The completions of a batch of requests while they grow. Sequences are numbered request by request."""

    def __init__(
        self, requests: Sequence[Request], distribution: TokenDistribution, settings: Settings, version: int
    ) -> None:
        self._distribution = distribution
        self._requests = [request for request in requests for _ in range(request.count)]
        self._limits = [request.max_tokens or settings.max_completion_length for request in self._requests]
        self._penalty = settings.repetition_penalty
        self._narrowers = _narrowers(settings)
        self._streams = [
            None if request.seed is None else np.random.default_rng([*request.seed, sample])
            for request in requests
            for sample in range(request.count)
        ]
        self.completions = [Completion([], [], [], False, version) for _ in self._requests]

    def is_done(self, sequence: int) -> bool:
        completion = self.completions[sequence]
        return completion.finished or len(completion.token_ids) == self._limits[sequence]

    def draw(self, logits: Tensor, sequences: Sequence[int]) -> Tensor:
        """Append one token to each of the sequences, whose logits these rows are."""
        positions = torch.tensor([len(self.completions[s].token_ids) for s in sequences], device=logits.device)
        logprobs = self._distribution.logprobs(logits, positions)
        tokens = self._gumbel_max(self._narrow(logits, logprobs, sequences, positions), sequences)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        for sequence, token, logprob in zip(sequences, tokens.tolist(), chosen.tolist(), strict=True):
            if not math.isfinite(logprob):
                origin = self._requests[sequence].prompt.example.origin
                message = (
                    "The model's logits for this row are not finite, so its weights have diverged or are broken."
                )
                fix = "Resume from an earlier checkpoint with a lower --learning_rate."
                raise RunError("non-finite", message, fix, origin.file, origin.line)
            completion = self.completions[sequence]
            completion.token_ids.append(token)
            completion.loss_mask.append(True)
            completion.sampler_logprobs.append(logprob)
            completion.finished = token in self._distribution.end_ids
        return tokens

    def _narrow(self, logits: Tensor, logprobs: Tensor, sequences: Sequence[int], positions: Tensor) -> Tensor:
        if self._penalty != 1:
            penalise = RepetitionPenaltyLogitsProcessor(self._penalty)
            pairs = [(self._requests[s], self.completions[s]) for s in sequences]
            seen = [[*one.prompt.token_ids.tolist(), *one.history, *own.token_ids] for one, own in pairs]
            rows = [
                penalise(positions.new_tensor([ids]), row[None]) for ids, row in zip(seen, logits, strict=True)
            ]
            logprobs = self._distribution.logprobs(torch.cat(rows), positions)
        for narrower in self._narrowers:
            logprobs = narrower(None, logprobs)
        return logprobs

    def _gumbel_max(self, scores: Tensor, sequences: Sequence[int]) -> Tensor:
        """An exact draw in two stages, a block of the vocabulary and then a token in it.

        It needs 2*sqrt(V) random numbers, few enough to take from each sequence's own stream on the host. And
        unlike a search of the cumulative sum, it is not moved by the rounding that batch shapes cause.
        """
        rows, vocabulary = scores.shape
        side = math.isqrt(vocabulary - 1) + 1
        streams = [self._streams[sequence] for sequence in sequences]
        drawn = np.stack([np.zeros((2, side)) if s is None else s.gumbel(size=(2, side)) for s in streams])
        noise = torch.from_numpy(drawn.astype(np.float32)).to(scores.device)
        blocks = torch.nn.functional.pad(scores, (0, side * side - vocabulary), value=-torch.inf).view(
            rows, side, side
        )
        greedy = torch.tensor([stream is None for stream in streams], device=scores.device)
        block = (torch.where(greedy[:, None], blocks.amax(-1), blocks.logsumexp(-1)) + noise[:, 0]).argmax(-1)
        return block * side + (blocks[torch.arange(rows), block] + noise[:, 1]).argmax(-1)


def _narrowers(settings: Settings) -> list[LogitsProcessor]:
    narrowers = []
    if settings.top_k and settings.top_k > 0:
        narrowers.append(TopKLogitsWarper(settings.top_k))
    if settings.top_p < 1:
        narrowers.append(TopPLogitsWarper(settings.top_p))
    if settings.min_p:
        narrowers.append(MinPLogitsWarper(settings.min_p))
    return narrowers
