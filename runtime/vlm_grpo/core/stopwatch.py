"""Timing the phases of a step."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

Metrics = dict[str, float]


class Stopwatch:
    def __init__(self, synchronize: Callable[[], None] = lambda: None, phases: Sequence[str] = ()) -> None:
        self._synchronize = synchronize
        self._start = time.perf_counter()
        self._seconds = dict.fromkeys(phases, 0.0)
        self.current = ""
        self.counts: Counter[str] = Counter()  # of the work that this rank did in the timed phases

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.current = name
        with self.part(name):
            yield
            self._synchronize()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Times a part of the current phase."""
        start = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - start

    def metrics(self) -> Metrics:
        seconds = {"step": time.perf_counter() - self._start, **self._seconds}
        return {f"time/{name}": value for name, value in seconds.items()}
