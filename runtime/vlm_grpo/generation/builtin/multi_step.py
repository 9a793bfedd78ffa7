"""Multi-step decode: several steps run with fixed shapes and memory addresses before the host reads the tokens.

It samples the same tokens as single-step decoding. Finished rows stay in the batch until enough rows have ended.
"""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.generation.builtin.decode_cache import DecodeCache
from vlm_grpo.generation.builtin.graph_runner import GraphRunner
from vlm_grpo.generation.builtin.sampling_state import SamplingState

_FREE_ROWS = 8  # a step reads every weight at any batch size, so this many idle rows cost almost nothing

# Maps each row's last token and its position to the next logits.
Forward = Callable[[Tensor, Tensor], Tensor]


class _Batch:
    """The tensors that a step reads and writes, for one set of rows."""

    def __init__(
        self,
        forward: Forward,
        tokens: Tensor,
        positions: Tensor,
        cache: DecodeCache,
        state: SamplingState,
        noise: Tensor,
    ) -> None:
        self._forward, self._cache, self._state = forward, cache, state
        self.tokens, self.positions = tokens, positions
        self._numbers, self._places = state.numbers_and_places(cache.sequences, tokens.device)
        # A row that is decoded past its end must not exceed the model's maximum position.
        self._last_positions = positions + positions.new_tensor(
            [state.tokens_left(one) for one in cache.sequences]
        )
        self._step_index = tokens.new_zeros(1)
        self._noise = torch.empty_like(noise, device=tokens.device)
        self.drawn = tokens.new_zeros(noise.shape[:2])
        self.logprobs = torch.zeros_like(self.drawn, dtype=torch.float32)

    def begin_multi_step(self, noise: Tensor) -> None:
        self._noise.copy_(noise)
        self._step_index.zero_()

    def step(self) -> None:
        self._cache.advance_on_device()
        self.positions.add_(1).clamp_(max=self._last_positions)
        logits = self._forward(self.tokens, self.positions)
        noise = self._noise.index_select(0, self._step_index)[0]
        tokens, logprobs = self._state.choose(logits, self._numbers, self._places, noise)
        self.tokens.copy_(tokens)
        self.drawn.index_copy_(0, self._step_index, tokens[None])
        self.logprobs.index_copy_(0, self._step_index, logprobs[None])
        self._places.add_(1)
        self._step_index.add_(1)


def decode_multi_step(
    forward: Forward,
    tokens: Tensor,
    positions: Tensor,
    cache: DecodeCache,
    state: SamplingState,
    graph_runner: GraphRunner,
    stop: StopRequest,
) -> None:
    """Decode to the end, starting from each row's first token and the largest position before that token."""

    def next_steps() -> int:
        return min(graph_runner.steps_per_read, max(map(state.tokens_left, cache.sequences)))

    def alive() -> list[bool]:
        return [not state.is_done(sequence) for sequence in cache.sequences]

    noise = state.noise(cache.sequences, graph_runner.steps_per_read)
    while rows := cache.keep(alive()):
        tokens, positions, noise = tokens[rows], positions[rows], noise[:, rows]
        cache.freeze_shapes(next_steps(), graph_runner.growth)
        batch = _Batch(forward, tokens, positions, cache, state, noise)
        max_idle = max(_FREE_ROWS, graph_runner.idle_share * len(rows))
        with closing(graph_runner.steps(batch.step)) as replays:
            while (steps := next_steps()) and cache.has_room(steps) and alive().count(False) < max_idle:
                stop.check()
                batch.begin_multi_step(noise)
                for _ in range(steps):
                    next(replays)
                cache.count(steps)
                noise = state.noise(cache.sequences, graph_runner.steps_per_read)  # while the device works
                state.record(cache.sequences, batch.drawn[:steps], batch.logprobs[:steps])
