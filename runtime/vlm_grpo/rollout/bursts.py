"""Decoding in which the host looks at the tokens once a burst. Within one, every shape and address is fixed.

It draws the tokens that decoding step by step would. A row that has ended runs on until enough of them have.
"""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from vlm_grpo.interrupts import StopRequest
from vlm_grpo.rollout.decode_cache import DecodeCache
from vlm_grpo.rollout.drawing import Draws
from vlm_grpo.rollout.replaying import Replayer

_FREE_ROWS = 8  # a step reads every weight whatever its size, so this many idle rows cost next to nothing

# From each row's last token and its position to the next logits.
Forward = Callable[[Tensor, Tensor], Tensor]


class _Batch:
    """All that a step reads and writes, for one set of rows."""

    def __init__(
        self, forward: Forward, tokens: Tensor, positions: Tensor, cache: DecodeCache, draws: Draws, noise: Tensor
    ) -> None:
        self._forward, self._cache, self._draws = forward, cache, draws
        self.tokens, self.positions = tokens, positions
        self._numbers, self._places = draws.whereabouts(cache.sequences, tokens.device)
        # A row that runs on must not leave the model's positions.
        self._last_positions = positions + positions.new_tensor([draws.room(one) for one in cache.sequences])
        self._turn = tokens.new_zeros(1)
        self._noise = torch.empty_like(noise, device=tokens.device)
        self.drawn = tokens.new_zeros(noise.shape[:2])
        self.logprobs = torch.zeros_like(self.drawn, dtype=torch.float32)

    def begin_burst(self, noise: Tensor) -> None:
        self._noise.copy_(noise)
        self._turn.zero_()

    def step(self) -> None:
        self._cache.advance_on_device()
        self.positions.add_(1).clamp_(max=self._last_positions)
        logits = self._forward(self.tokens, self.positions)
        noise = self._noise.index_select(0, self._turn)[0]
        tokens, logprobs = self._draws.choose(logits, self._numbers, self._places, noise)
        self.tokens.copy_(tokens)
        self.drawn.index_copy_(0, self._turn, tokens[None])
        self.logprobs.index_copy_(0, self._turn, logprobs[None])
        self._places.add_(1)
        self._turn.add_(1)


def decode_in_bursts(
    forward: Forward,
    tokens: Tensor,
    positions: Tensor,
    cache: DecodeCache,
    draws: Draws,
    replayer: Replayer,
    stop: StopRequest,
) -> None:
    """From each row's first token, and the largest position before it."""

    def next_steps() -> int:
        return min(replayer.burst, max(map(draws.room, cache.sequences)))

    def alive() -> list[bool]:
        return [not draws.is_done(sequence) for sequence in cache.sequences]

    noise = draws.noise(cache.sequences, replayer.burst)
    while rows := cache.keep(alive()):
        tokens, positions, noise = tokens[rows], positions[rows], noise[:, rows]
        cache.hold_still(next_steps(), replayer.growth)
        batch = _Batch(forward, tokens, positions, cache, draws, noise)
        most_idle = max(_FREE_ROWS, replayer.idle_share * len(rows))
        with closing(replayer.steps(batch.step)) as replays:
            while (steps := next_steps()) and cache.has_room(steps) and alive().count(False) < most_idle:
                stop.check()
                batch.begin_burst(noise)
                for _ in range(steps):
                    next(replays)
                cache.count(steps)
                noise = draws.noise(cache.sequences, replayer.burst)  # while the device works
                draws.record(cache.sequences, batch.drawn[:steps], batch.logprobs[:steps])
