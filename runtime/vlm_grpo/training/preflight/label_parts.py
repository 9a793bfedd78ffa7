"""Candidates for the right answer, for labels that only the user's reward file can interpret."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from vlm_grpo.data.example import Example
from vlm_grpo.rewards.catalog import BOXED, TAGGED

REPLY_SHAPES = (TAGGED, BOXED, "Answer: {}", "#### {}", "{}")
_MOST_PARTS = 8


def possible_answers(examples: Sequence[Example]) -> Iterator[list[str]]:
    """Yield one answer per row: first the complete labels, then each value inside object or list labels."""
    yield [example.answer for example in examples]
    parts = [list(islice(_values_in(example.ground_truth), _MOST_PARTS)) for example in examples]
    for place in range(max(map(len, parts))):
        yield [own[place] if place < len(own) else one.answer for own, one in zip(parts, examples, strict=True)]


def _values_in(label: Any) -> Iterator[str]:
    for value in label.values() if isinstance(label, dict) else label if isinstance(label, list) else ():
        yield str(value)
        if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(one, str) for one in value)):
            yield from _values_in(value)
