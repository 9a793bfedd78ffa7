"""A pass over every row and image. No torch."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from vlm_grpo.config.episode_settings import short_name
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example, Inspected
from vlm_grpo.data.images import inspect_image
from vlm_grpo.data.videos import inspect_video
from vlm_grpo.training.preflight.overlap import row_digest

SHOWN_PER_CODE = 5
_CHUNK_ROWS = 256


@dataclass
class Row:
    index: int
    example: Example
    sizes: list[tuple[int, int]]  # of its images
    findings: list[Finding] = field(default_factory=list)
    media_digests: list[bytes] = field(default_factory=list)

    @property
    def usable(self) -> bool:
        return not any(finding.level == "error" for finding in self.findings)


class RowCheck:
    """Checks each usable row, or each chunk of rows. `conclusions` then reports on all the rows together."""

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

    def findings(self) -> list[Finding]:
        findings = []
        for kind, shown in self._shown.items():
            findings += shown
            if rest := self._counts[kind] - len(shown):
                findings.append(
                    Finding(shown[0].level, shown[0].code, f"{rest:,} more rows have this problem.", shown[-1].fix)
                )
        return findings


class ImageSizes:
    """Decodes each file once, however many rows and passes use it."""

    def __init__(self) -> None:
        self._by_path: dict[str, Inspected] = {}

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
            known = known or (inspect_image if media.kind == "image" else inspect_video)(media, example.origin)
            if isinstance(media.source, str):
                self._by_path[media.source] = known
            inspected.append(known)
        return inspected


def _image_sizes(example: Example, inspected: Sequence[Inspected]) -> list[tuple[int, int]]:
    return [one.size for media, one in zip(example.media, inspected, strict=True) if media.kind == "image"]


@dataclass
class Scan:
    usable: Dataset
    rejected: int
    columns: set[str]
    # A hash of the usable rows' text and image sizes, in order. Moving the files does not change it.
    fingerprint: str


def scan_rows(
    dataset: Dataset,
    checks: Sequence[RowCheck],
    sizes: ImageSizes,
    problems: Problems,
    console: Console,
    activity: str,
) -> Scan:
    usable, columns, digest = np.zeros(len(dataset), bool), set[str](), hashlib.sha256()
    row_digests = np.zeros(len(dataset), np.uint64)
    with console.counting(activity, len(dataset)) as advance:
        for count, rows in _decoded_chunks(dataset, sizes, problems):
            for check in checks:
                check.check_chunk([row for row in rows if row.usable])
            for row in rows:
                for finding in row.findings:
                    problems.add(finding)
                if row.usable:
                    example, usable[row.index] = row.example, True
                    row_digests[row.index] = row_digest(example, row.media_digests)
                    columns.update(example.columns)
                    names = [os.path.basename(media.label) for media in example.media]
                    texts = [message.text for message in example.messages]
                    digest.update(repr((texts, example.answer, names, row.sizes)).encode())
                    digest.update(short_name(example.env or "").encode())
            advance(by=count)
    scanned = replace(dataset, digests=row_digests)
    return Scan(scanned.select(usable), int((~usable).sum()), columns, digest.hexdigest())


def _decoded_chunks(dataset: Dataset, sizes: ImageSizes, problems: Problems) -> Iterator[tuple[int, list[Row]]]:
    def decode(row: Row) -> None:
        try:
            inspected = sizes.inspect(row.example)
            row.sizes, row.media_digests = _image_sizes(row.example, inspected), [one.digest for one in inspected]
        except InputError as error:
            row.findings += error.findings

    with ThreadPoolExecutor(min(32, os.cpu_count() or 1)) as pool:
        for start in range(0, len(dataset), _CHUNK_ROWS):
            indices, rows = range(start, min(start + _CHUNK_ROWS, len(dataset))), []
            for index in indices:
                try:
                    rows.append(Row(index, dataset[index], []))
                except InputError as error:
                    problems.add(error.findings[0])
            list(pool.map(decode, [row for row in rows if row.example.media]))
            yield len(indices), rows
