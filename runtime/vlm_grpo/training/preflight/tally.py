"""What a check has found in the rows so far. The tallies of consecutive ranges of rows can be merged. No torch."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.core.findings import Finding
from vlm_grpo.data.example import Example

Key = tuple[str | int, ...]


@dataclass
class Row:
    index: int  # among the rows of a pass: the training rows, and then the held-out rows
    example: Example
    sizes: list[tuple[int, int]]  # of its images
    findings: list[Finding] = field(default_factory=list)
    media_digests: list[bytes] = field(default_factory=list)

    @property
    def usable(self) -> bool:
        return not any(finding.level == "error" for finding in self.findings)


class Tally:
    """For each key: a count, and the first few rows that were counted."""

    def __init__(self) -> None:
        self._counts: Counter[Key] = Counter()
        self._limits: dict[Key, int] = {}
        self._rows: dict[Key, list[Row | int]] = {}  # after a merge, a row is read again only if it is needed
        self._read_row: Callable[[int], Row] | None = None

    def add(self, *key: str | int, row: Row | None = None, keep: int = 1) -> None:
        self._counts[key] += 1
        if row and self._counts[key] <= keep:
            self._limits[key] = keep
            self._rows.setdefault(key, []).append(row)

    def count(self, *key: str | int) -> int:
        return self._counts[key]

    def counts(self, kind: str) -> Counter[Any]:
        """The counts of the keys that start with `kind`, by the rest of the key, in order of first appearance."""
        found = ((key[1:], count) for key, count in self._counts.items() if key[0] == kind)
        return Counter({rest[0] if len(rest) == 1 else rest: count for rest, count in found})

    def rows(self, *key: str | int) -> list[Row]:
        read: Any = self._read_row
        return [row if isinstance(row, Row) else read(row) for row in self._rows.get(key, [])]

    def example(self, *key: str | int) -> Example:
        """The first row's example."""
        return self.rows(*key)[0].example

    def to_json(self) -> list[Any]:
        indices = {
            key: [one.index if isinstance(one, Row) else one for one in rows] for key, rows in self._rows.items()
        }
        return [
            [key, count, self._limits.get(key, 0), indices.get(key, [])] for key, count in self._counts.items()
        ]

    def replace_with(self, parts: list[list[Any]], read_row: Callable[[int], Row]) -> None:
        """`parts` are the results of `to_json`, in the order of their rows."""
        self._counts, self._limits, self._rows, self._read_row = Counter(), {}, {}, read_row
        for listed, count, limit, indices in (entry for part in parts for entry in part):
            self._counts[key := tuple(listed)] += count
            self._limits[key] = max(limit, self._limits.get(key, 0))
            self._rows[key] = (self._rows.get(key, []) + indices)[: self._limits[key]]
