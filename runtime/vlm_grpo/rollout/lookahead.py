"""The next step's images are decoded on a thread, while an accelerator works on this one."""

import copy
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from vlm_grpo.data.example import Example
from vlm_grpo.models.encoding import Encoder, Prompt


class Lookahead:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = copy.deepcopy(encoder)  # a tokenizer cannot serve two threads
        self._thread = ThreadPoolExecutor(1, "lookahead")
        self._expected: dict[int, Future[Prompt]] = {}

    def expect(self, examples: Mapping[int, Example]) -> None:
        """By row. What was expected before and not taken is forgotten."""
        self._expected = {row: self._thread.submit(self._encoder.encode, one) for row, one in examples.items()}

    def take(self, row: int) -> Prompt | None:
        """A bad row raises here, at the step that it belongs to."""
        future = self._expected.pop(row, None)
        return future.result() if future else None

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
