"""A pass over every row and image. No torch."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.data.images import verify_image
from vlm_grpo.findings import Finding, InputError
from vlm_grpo.tracking.console import Console

SHOWN_PER_CODE = 5
_CHUNK_ROWS = 256

Sizes = list[tuple[int, int]]
# Raises InputError for a row that cannot be used. It gets the row's image sizes too.
RowCheck = Callable[[Example, Sizes], None]


class Problems:
    """Counts every finding, and keeps the first few of each code."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._shown: list[Finding] = []

    def add(self, finding: Finding) -> None:
        self.counts[finding.code] += 1
        if self.counts[finding.code] <= SHOWN_PER_CODE:
            self._shown.append(finding)

    def findings(self) -> list[Finding]:
        findings = []
        for code, count in self.counts.items():
            findings += [finding for finding in self._shown if finding.code == code]
            if count > SHOWN_PER_CODE:
                message = f"{count - SHOWN_PER_CODE:,} more rows have this problem."
                findings.append(Finding(findings[-1].level, code, message, findings[-1].fix))
        return findings


class ImageSizes:
    """Decodes each image file once, however many rows and passes name it."""

    def __init__(self) -> None:
        self._by_path: dict[str, tuple[int, int]] = {}

    def of(self, example: Example) -> Sizes:
        sizes = []
        for media in example.media:
            size = self._by_path.get(media.source) if isinstance(media.source, str) else None
            sizes.append(size or verify_image(media, example.origin))
            if isinstance(media.source, str):
                self._by_path[media.source] = sizes[-1]
        return sizes


@dataclass
class Scan:
    usable: Dataset
    problems: Problems = field(default_factory=Problems)
    columns: set[str] = field(default_factory=set)
    # Of the usable rows' text and image sizes, in order. Moving the files does not change it.
    fingerprint: str = ""


def scan_rows(dataset: Dataset, check: RowCheck, image_sizes: ImageSizes, console: Console, activity: str) -> Scan:
    scan = Scan(dataset)
    usable = np.zeros(len(dataset), bool)
    digest = hashlib.sha256()
    with console.counting(activity, len(dataset)) as advance:
        for index, outcome in enumerate(_decoded_rows(dataset, image_sizes)):
            advance()
            try:
                if isinstance(outcome, InputError):
                    raise outcome
                check(*outcome)
            except InputError as error:
                scan.problems.add(error.findings[0])
                continue
            example, sizes = outcome
            usable[index] = True
            scan.columns.update(example.columns)
            names = [os.path.basename(media.label) for media in example.media]
            digest.update(repr((example.question, example.answer, names, sizes)).encode())
    scan.usable, scan.fingerprint = dataset.select(usable), digest.hexdigest()
    return scan


def _decoded_rows(dataset: Dataset, image_sizes: ImageSizes) -> Iterator[tuple[Example, Sizes] | InputError]:
    def read(index: int) -> Example | InputError:
        try:
            return dataset[index]
        except InputError as error:
            return error

    def decode(example: Example) -> tuple[Example, Sizes] | InputError:
        try:
            return example, image_sizes.of(example)
        except InputError as error:
            return error

    with ThreadPoolExecutor(min(32, os.cpu_count() or 1)) as pool:
        for start in range(0, len(dataset), _CHUNK_ROWS):
            rows = [read(index) for index in range(start, min(start + _CHUNK_ROWS, len(dataset)))]
            decoded = pool.map(decode, [row for row in rows if isinstance(row, Example) and row.media])
            for row in rows:
                yield row if isinstance(row, InputError) else next(decoded) if row.media else (row, [])
