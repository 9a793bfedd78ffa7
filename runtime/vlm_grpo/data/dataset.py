"""The rows of several files as one lazy sequence of examples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.example import Example, Origin
from vlm_grpo.data.jsonl import JsonLines
from vlm_grpo.data.rows import RowOptions, read_row
from vlm_grpo.data.templates import choose_template
from vlm_grpo.findings import InputError


class Container(Protocol):
    """Records by position, read from disk when asked for."""

    name: str

    def __len__(self) -> int: ...
    def origin(self, index: int) -> Origin: ...
    def record(self, index: int) -> Any: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Source:
    container: Container
    options: RowOptions


@dataclass(frozen=True)
class Dataset:
    sources: tuple[Source, ...]
    rows: NDArray[np.int64]  # [rows, 2]: which source, and which of its records

    @classmethod
    def of(cls, sources: Sequence[Source]) -> Dataset:
        parts = [
            np.stack([np.full(len(source.container), number), np.arange(len(source.container))], axis=1)
            for number, source in enumerate(sources)
        ]
        return cls(tuple(sources), np.concatenate([np.empty((0, 2), np.int64), *parts]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        number, record = self.rows[index].tolist()
        container = self.sources[number].container
        return read_row(container.record(record), container.origin(record), self.sources[number].options)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def select(self, indices: NDArray[Any]) -> Dataset:
        return replace(self, rows=self.rows[indices])

    def split(self, ratio: float, seed: int) -> tuple[Dataset, Dataset]:
        """The rows that stay, and a random share that is held out."""
        held_out = np.zeros(len(self), bool)
        held_out[np.random.RandomState(seed).permutation(len(self))[: max(1, round(ratio * len(self)))]] = True
        return self.select(~held_out), self.select(held_out)

    def close(self) -> None:
        for source in self.sources:
            source.container.close()


def open_training_rows(settings: Settings) -> Dataset:
    return _open(settings, settings.data_file_paths, settings.image_folders, settings.reward_method)


def open_held_out_rows(settings: Settings) -> Dataset:
    files, methods = settings.val_file_paths, settings.reward_method
    if len(set(methods)) == 1:
        methods = methods[:1] * len(files)
    elif files and methods and len(methods) != len(files):
        raise InputError(
            "list-lengths-differ",
            f"The training files have different reward methods, which cannot be paired with {len(files)} "
            "held-out files.",
            "Give one held-out file for each training file, in the same order.",
        )
    return _open(settings, files, settings.val_image_folders, methods)


def _open(settings: Settings, files: list[str], folders: list[str], methods: list[str]) -> Dataset:
    template = choose_template(settings.question_template, settings.task_type)
    sources = []
    for number, name in enumerate(files):
        path = Path(name).expanduser()
        root = Path(folders[number]).expanduser() if folders else path.parent
        container = JsonLines(path)
        if not len(container):
            raise InputError("no-rows", "The file has no rows.", "Check that it was written in full.", name)
        sources.append(
            Source(container, RowOptions(str(root), methods[number] if methods else "default", template))
        )
    return Dataset.of(sources)
