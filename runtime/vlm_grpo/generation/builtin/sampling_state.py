"""Samples the next token of many sequences. A token's random numbers depend only on its seed and position."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.core.findings import RunError
from vlm_grpo.data.example import Origin
from vlm_grpo.generation.builtin.noise import gumbel_noise, host_gumbel_noise, random_key
from vlm_grpo.generation.sampler import Request
from vlm_grpo.models.distribution import TokenDistribution
from vlm_grpo.models.group import Completion


class SamplingState:
    """The replies to a batch of requests while they are sampled. Sequences are numbered request by request.

    Sampling a token takes two calls: `choose` on the device, and `record` on the host.
    """

    def __init__(
        self, requests: Sequence[Request], distribution: TokenDistribution, config: SamplingConfig, version: int
    ) -> None:
        self._distribution = distribution
        self._requests = [request for request in requests for _ in range(request.count)]
        self._limits = [request.max_tokens or config.max_completion_length for request in self._requests]
        self._draws_on_host = config.host_sampling_noise
        self._penalty = config.repetition_penalty
        self._logits_processors = _logits_processors(config)
        self._seeds = [
            None if request.seed is None else (*request.seed, sample)
            for request in requests
            for sample in range(request.count)
        ]
        self._vocabulary = 0  # known from the first logits
        self.completions = [Completion([], [], [], False, version) for _ in self._requests]

    def tokens_left(self, sequence: int) -> int:
        """The maximum number of tokens that the sequence may still get."""
        completion = self.completions[sequence]
        return 0 if completion.finished else self._limits[sequence] - len(completion.token_ids)

    def is_done(self, sequence: int) -> bool:
        return not self.tokens_left(sequence)

    def draw(self, logits: Tensor, sequences: Sequence[int]) -> Tensor:
        """Append one token to each sequence. `logits` has one row per sequence."""
        if not self._vocabulary:
            self._prepare(logits.shape[1], logits.device)
        numbers, places = self.numbers_and_places(sequences, logits.device)
        noise = self.host_noise(sequences, 1)
        tokens, logprobs = self.choose(
            logits, numbers, places, None if noise is None else noise[0].to(logits.device)
        )
        self.record(sequences, tokens[None], logprobs[None])
        return tokens

    def numbers_and_places(self, sequences: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """The sequences' numbers, and the index of the next token in each reply."""
        places = [len(self.completions[sequence].token_ids) for sequence in sequences]
        return torch.tensor(list(sequences), device=device), torch.tensor(places, device=device)

    def host_noise(self, sequences: Sequence[int], steps: int) -> Tensor | None:
        """The noise of each sequence's next `steps` tokens, or None if `choose` computes it on the device."""
        if not self._draws_on_host:
            return None
        places = [len(self.completions[sequence].token_ids) for sequence in sequences]
        seeds = [self._seeds[sequence] or () for sequence in sequences]
        return host_gumbel_noise(seeds, places, steps, 2 * _side(self._vocabulary))

    def choose(
        self, logits: Tensor, numbers: Tensor, places: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The tokens and their log-probs. It never waits for the device, so a CUDA graph can capture it."""
        scores = logprobs = self._distribution.logprobs(logits, places)
        if self._penalty != 1:
            penalised = torch.where(logits < 0, logits * self._penalty, logits / self._penalty)
            seen = self._seen.index_select(0, numbers)
            scores = self._distribution.logprobs(torch.where(seen, penalised, logits), places)
        for processor in self._logits_processors:
            scores = processor(None, scores)
        is_greedy = self._is_greedy.index_select(0, numbers)
        if noise is None:
            noise = gumbel_noise(self._keys.index_select(0, numbers), places, 2 * _side(self._vocabulary))
        tokens = _gumbel_max(scores, noise.masked_fill_(is_greedy[:, None], 0), is_greedy)
        if self._penalty != 1:
            self._seen.view(-1).index_fill_(0, numbers * self._vocabulary + tokens, True)
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0]

    def continues(self, tokens: Tensor, numbers: Tensor, lengths: Tensor) -> Tensor:
        """The opposite of `is_done`, on the device, for replies with these last tokens and lengths."""
        is_end = (tokens[:, None] == self._end_ids).any(dim=1)
        return ~is_end & (lengths < self._limits_on_device.index_select(0, numbers))

    def record(self, sequences: Sequence[int], tokens: Tensor, logprobs: Tensor) -> None:
        """Both tensors are [steps, sequences]. Tokens sampled after the end of a sequence are dropped."""
        drawn, scores = tokens.T.cpu().numpy(), logprobs.T.cpu().numpy()
        is_end, steps = np.isin(drawn, self._distribution.end_ids), drawn.shape[1]
        counts = np.where(is_end.any(axis=1), is_end.argmax(axis=1) + 1, steps)
        counts = np.minimum(counts, [self.tokens_left(sequence) for sequence in sequences])
        is_broken = (~np.isfinite(scores) & (np.arange(steps) < counts[:, None])).any(axis=1)
        if is_broken.any():
            raise _non_finite(self._requests[sequences[int(is_broken.argmax())]].prompt.example.origin)
        for sequence, count, ids, values in zip(sequences, counts.tolist(), drawn, scores, strict=True):
            if count:
                completion = self.completions[sequence]
                completion.token_ids += ids[:count].tolist()
                completion.loss_mask += [True] * count
                completion.sampler_logprobs += values[:count].tolist()
                completion.finished = completion.token_ids[-1] in self._distribution.end_ids

    def _prepare(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary = vocabulary
        self._is_greedy = torch.tensor([seed is None for seed in self._seeds], device=device)
        self._keys = torch.tensor([random_key(seed or ()) for seed in self._seeds], device=device)
        self._limits_on_device = torch.tensor(self._limits, device=device)
        self._end_ids = torch.tensor(self._distribution.end_ids, device=device)
        if self._penalty != 1:
            seen = torch.zeros(len(self._requests), vocabulary, dtype=torch.bool)
            for row, request in zip(seen, self._requests, strict=True):
                known = (*request.prompt.token_ids.tolist(), *request.history)
                row[[token for token in known if token < vocabulary]] = True  # a placeholder may have no logit
            self._seen = seen.to(device)


def _side(vocabulary: int) -> int:
    return math.isqrt(vocabulary - 1) + 1


def _gumbel_max(scores: Tensor, noise: Tensor, is_greedy: Tensor) -> Tensor:
    """Exact sampling in two stages: first a block of the vocabulary, then a token in that block.

    It needs only 2*sqrt(V) random numbers per token.
    Unlike a search of the cumulative sum, it is robust to rounding differences between batch shapes.
    """
    rows, vocabulary = scores.shape
    side = _side(vocabulary)
    blocks = torch.nn.functional.pad(scores, (0, side * side - vocabulary), value=-torch.inf).view(
        rows, side, side
    )
    block = (torch.where(is_greedy[:, None], blocks.amax(-1), blocks.logsumexp(-1)) + noise[:, :side]).argmax(-1)
    within = blocks.gather(1, block[:, None, None].expand(-1, 1, side))[:, 0]
    return block * side + (within + noise[:, side:]).argmax(-1)


def _non_finite(origin: Origin) -> RunError:
    message = "The model's logits for this row are not finite, so its weights have diverged or are broken."
    fix = "Resume from an earlier checkpoint with a lower --learning_rate."
    return RunError("non-finite", message, fix, origin.file, origin.line)


def _logits_processors(config: SamplingConfig) -> list[LogitsProcessor]:
    processors = []
    if config.top_k and config.top_k > 0:
        processors.append(TopKLogitsWarper(config.top_k))
    if config.top_p < 1:
        processors.append(TopPLogitsWarper(config.top_p))
    if config.min_p:
        processors.append(MinPLogitsWarper(config.min_p))
    return processors
