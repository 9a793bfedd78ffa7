"""A pass over every row and image. No torch."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.config.episode_settings import short_name
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example, Inspected
from vlm_grpo.data.images import inspect_image
from vlm_grpo.data.videos import inspect_video
from vlm_grpo.training.preflight.overlap import row_digest
from vlm_grpo.training.preflight.tally import Row, Tally

SHOWN_PER_CODE = 5
CHUNK_ROWS = 256


class RowCheck:
    """Checks each usable row, or each chunk of rows. `conclusions` then reports on all the rows together.

    Whatever `conclusions` needs from the rows must be in `tally`, because another rank or an earlier start may
    have checked them.
    """

    @cached_property
    def tally(self) -> Tally:
        return Tally()

    def check(self, row: Row) -> None:
        """Raise InputError for a row that cannot be used, or add warnings to it."""

    def check_chunk(self, rows: Sequence[Row]) -> None:
        for row in rows:
            try:
                self.check(row)
            except InputError as error:
                if error.findings[0].file is None:
                    raise  # the error is not about this row
                row.findings += error.findings

    def conclusions(self) -> list[Finding]:
        return []


class Problems:
    """Counts every finding, and keeps the first few of each kind."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._shown: dict[tuple[str, str], list[Finding]] = {}

    def add(self, finding: Finding) -> None:
        kind = (finding.level, finding.code)
        self._counts[kind] += 1
        if self._counts[kind] <= SHOWN_PER_CODE:
            self._shown.setdefault(kind, []).append(finding)

    def to_json(self) -> list[Any]:
        return [[self._counts[kind], [one.to_json() for one in shown]] for kind, shown in self._shown.items()]

    @classmethod
    def merged(cls, parts: Sequence[list[Any]]) -> Self:
        problems = cls()
        for count, shown in (entry for part in parts for entry in part):
            for fields in shown:
                problems.add(Finding(**fields))
            problems._counts[shown[0]["level"], shown[0]["code"]] += count - len(shown)
        return problems

    def findings(self) -> list[Finding]:
        findings = []
        for kind, shown in self._shown.items():
            findings += shown
            if rest := self._counts[kind] - len(shown):
                findings.append(
                    Finding(shown[0].level, shown[0].code, f"{rest:,} more rows have this problem.", shown[-1].fix)
                )
        return findings


def file_state(path: str) -> list[int] | None:
    """Any write to the file changes this, even if the size and the modification time are restored."""
    try:
        state = os.stat(path)
    except (OSError, ValueError):  # the check of the row reports the cause
        return None
    return [state.st_size, state.st_mtime_ns, state.st_ctime_ns]


class ImageSizes:
    """Decodes each file once, however many rows and passes use it."""

    def __init__(self) -> None:
        self._by_path: dict[str, Inspected] = {}
        self._states: dict[str, list[int] | None] = {}  # before decoding, and also of the files that failed

    def entries(self) -> dict[str, list[Any]]:
        """For each file, as JSON: its state, and then its size and hashes if it could be decoded."""
        entries: dict[str, list[Any]] = {path: [state] for path, state in self._states.items()}
        for path, one in self._by_path.items():
            entries[path] += [*one.size, one.digest.hex(), one.checksum.hex()]
        return entries

    def add_entries(self, entries: Mapping[str, list[Any]]) -> None:
        for path, (state, *found) in entries.items():
            self._states[path] = state
            if found:
                self._by_path[path] = Inspected((found[0], found[1]), *map(bytes.fromhex, found[2:]))

    def of(self, example: Example) -> list[tuple[int, int]]:
        return _image_sizes(example, self.inspect(example))

    def checksum_of(self, path: str) -> bytes:
        """The checksum of a file that has already been inspected."""
        return self._by_path[path].checksum

    def inspect(self, example: Example) -> list[Inspected]:
        """One result for each image and video of the example."""
        inspected = []
        for media in example.media:
            known = self._by_path.get(media.source) if isinstance(media.source, str) else None
            if not known and isinstance(media.source, str):
                self._states[media.source] = file_state(media.source)
            known = known or (inspect_image if media.kind == "image" else inspect_video)(media, example.origin)
            if isinstance(media.source, str):
                self._by_path[media.source] = known
            inspected.append(known)
        return inspected


def _image_sizes(example: Example, inspected: Sequence[Inspected]) -> list[tuple[int, int]]:
    return [one.size for media, one in zip(example.media, inspected, strict=True) if media.kind == "image"]


@dataclass
class Scan:
    usable: NDArray[np.bool_]
    digests: NDArray[np.uint64]
    columns: set[str]
    problems: Problems
    # A hash of the usable training rows' text and image sizes, in order. Moving the files does not change it.
    fingerprint: str = ""


@dataclass(frozen=True)
class RowPass:
    rows: Dataset  # the training rows, and then the held-out rows
    num_training: int
    checks: Sequence[RowCheck]
    sizes: ImageSizes
    activity: str

    def scan_all(self, console: Console) -> Scan:
        digest = hashlib.sha256()
        scan = self.scan(range(len(self.rows)), console, lambda text: digest.update(text.encode()))
        return replace(scan, fingerprint=digest.hexdigest())

    def scan(self, indices: range, console: Console, to_fingerprint: Callable[[str], object]) -> Scan:
        scan = Scan(np.zeros(len(indices), bool), np.zeros(len(indices), np.uint64), set(), Problems())
        with console.counting(self.activity, len(indices)) as advance:
            for count, rows in self._decoded_chunks(indices, scan.problems):
                for check in self.checks:
                    check.check_chunk([row for row in rows if row.usable])
                for row in rows:
                    for finding in row.findings:
                        scan.problems.add(finding)
                    if row.usable:
                        scan.usable[row.index - indices.start] = True
                        scan.digests[row.index - indices.start] = row_digest(row.example, row.media_digests)
                        scan.columns.update(row.example.columns)
                    if row.usable and row.index < self.num_training:
                        to_fingerprint(_fingerprint_text(row))
                advance(by=count)
        return scan

    def read(self, index: int) -> Row:
        example = self.rows[index]
        return Row(index, example, self.sizes.of(example))

    def _decoded_chunks(self, indices: range, problems: Problems) -> Iterator[tuple[int, list[Row]]]:
        def decode(row: Row) -> None:
            try:
                inspected = self.sizes.inspect(row.example)
                row.sizes = _image_sizes(row.example, inspected)
                row.media_digests = [one.digest for one in inspected]
            except InputError as error:
                row.findings += error.findings

        with ThreadPoolExecutor(min(32, os.cpu_count() or 1)) as pool:
            for start in range(0, len(indices), CHUNK_ROWS):
                chunk, rows = indices[start : start + CHUNK_ROWS], []
                for index in chunk:
                    try:
                        rows.append(Row(index, self.rows[index], []))
                    except InputError as error:
                        problems.add(error.findings[0])
                list(pool.map(decode, [row for row in rows if row.example.media]))
                yield len(chunk), rows


def _fingerprint_text(row: Row) -> str:
    """Checkpoints store a hash of this text, so it must not change."""
    example = row.example
    names = [os.path.basename(media.label) for media in example.media]
    texts = [message.text for message in example.messages]
    return repr((texts, example.answer, names, row.sizes)) + short_name(example.env or "")
