"""A decoding batch: sequences join it, are decoded, and leave it.

Several steps run with fixed shapes and memory addresses before the host reads the tokens, so that a graph runner
can replay them. A finished row stays in the batch until the batch is rebuilt.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm_grpo.generation.builtin.decode_cache import DecodeCache
from vlm_grpo.generation.builtin.graph_runner import GraphRunner
from vlm_grpo.generation.builtin.sampling_state import SamplingState

# Maps each row's last token and its position to the next logits.
Forward = Callable[[Tensor, Tensor], Tensor]


@dataclass
class DecodeBatch:
    forward: Forward
    cache: DecodeCache
    state: SamplingState
    graph_runner: GraphRunner
    tokens: Tensor  # each row's last token, which the model has not read yet
    positions: Tensor  # the largest position that each row has used
    passes: int = 0

    def start(self, sequences: Sequence[int], logits: Tensor, positions: Tensor) -> None:
        """Samples the first token of the sequences that were last added to the cache."""
        self.tokens = torch.cat([self.tokens, self.state.draw(logits, sequences)])
        self.positions = torch.cat([self.positions, positions])

    def live(self) -> list[int]:
        return [sequence for sequence in self.cache.sequences if not self.state.is_done(sequence)]

    def drop_finished(self) -> None:
        rows = self.cache.keep([not self.state.is_done(sequence) for sequence in self.cache.sequences])
        self.tokens, self.positions = self.tokens[rows], self.positions[rows]

    def decode(self, after_read: Callable[[list[int]], bool]) -> None:
        """Decodes until the batch should be rebuilt, or until `after_read` is true of the live sequences."""
        cache, state, runner = self.cache, self.state, self.graph_runner
        live = cache.sequences
        longest = max(map(self._length, live))
        # An ended row still writes one column past its last token.
        span = self._longest_after(live, max(runner.growth, runner.steps_per_read, longest)) + 1
        cache.fix_shapes([self._length(sequence) for sequence in live], span)
        step = _Step(self)
        min_live = len(live) - runner.max_idle(len(live))
        with closing(runner.steps(step.run)) as replays:
            while True:
                steps = min(runner.steps_per_read, max(map(state.tokens_left, live)))
                if self._longest_after(live, steps) >= span:
                    return
                step.begin()
                for _ in range(steps):
                    next(replays)
                self.passes += steps
                state.record(cache.sequences, step.tokens[:steps], step.logprobs[:steps])
                live = self.live()
                if after_read(live) or len(live) <= max(min_live, 0):
                    return

    def _length(self, sequence: int) -> int:
        """The number of the sequence's own tokens in the cache."""
        return self.cache.earlier_tokens(sequence) + len(self.state.completions[sequence].token_ids) - 1

    def _longest_after(self, sequences: Sequence[int], steps: int) -> int:
        return max(self._length(one) + min(steps, self.state.tokens_left(one)) for one in sequences)


class _Step:
    """One decoding step. It reads and writes only tensors on the device, so it can be recorded and replayed."""

    def __init__(self, batch: DecodeBatch) -> None:
        self._batch, tokens = batch, batch.tokens
        self._numbers, self._places = batch.state.numbers_and_places(batch.cache.sequences, tokens.device)
        self._is_active = torch.ones_like(tokens, dtype=torch.bool)
        self._noise: Tensor | None = None
        self._index = tokens.new_zeros(1)  # the row of the two tensors below that the next step writes
        self.tokens = tokens.new_zeros(batch.graph_runner.steps_per_read, len(tokens))
        self.logprobs = torch.zeros_like(self.tokens, dtype=torch.float32)

    def begin(self) -> None:
        """Call before each series of steps."""
        self._index.zero_()
        noise = self._batch.state.host_noise(self._batch.cache.sequences, len(self.tokens))
        if noise is not None:  # a recorded step keeps reading the first tensor
            self._noise = noise.to(self.tokens.device) if self._noise is None else self._noise.copy_(noise)

    def run(self) -> None:
        batch = self._batch
        batch.cache.begin_step(self._is_active)
        logits = batch.forward(batch.tokens, batch.positions.add_(self._is_active))
        batch.cache.end_step()
        noise = None if self._noise is None else self._noise.index_select(0, self._index)[0]
        tokens, logprobs = batch.state.choose(logits, self._numbers, self._places, noise)
        batch.tokens.copy_(tokens)
        self.tokens.index_copy_(0, self._index, tokens[None])
        self.logprobs.index_copy_(0, self._index, logprobs[None])
        self._index.add_(1)
        self._is_active.logical_and_(batch.state.continues(tokens, self._numbers, self._places.add_(1)))
