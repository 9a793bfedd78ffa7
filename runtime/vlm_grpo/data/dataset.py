"""The rows of several files as one lazy sequence of examples."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.config.components import DataConfig
from vlm_grpo.config.episode_settings import BUILT_IN
from vlm_grpo.config.fields import FileOptions
from vlm_grpo.config.recipes import TEMPLATES
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.containers import Container, Reading, SelectedRows, open_containers, open_data_file, split_name
from vlm_grpo.data.dataset_list import is_dataset_list, read_dataset_list
from vlm_grpo.data.example import Example, Origin
from vlm_grpo.data.generated import GeneratedRows
from vlm_grpo.data.labelled.spreadsheet import ColumnChoice
from vlm_grpo.data.meta import is_meta, read_meta
from vlm_grpo.data.rows import RowOptions, read_row
from vlm_grpo.data.templates import FormatPrompt, Templates

_READING = threading.Lock()  # a container has one read position, and rollout threads read rows too


@dataclass(frozen=True)
class Source:
    container: Container
    options: RowOptions
    sample_ratio: float = 1.0


@dataclass(frozen=True)
class Dataset:
    sources: tuple[Source, ...]
    rows: NDArray[np.int64]  # [rows, 2]: the index of the source, and the index of the record in that source
    findings: tuple[Finding, ...] = ()  # from opening the files
    digests: NDArray[np.uint64] | None = None  # a hash of each row's content; None until the rows are scanned

    @classmethod
    def of(cls, sources: Sequence[Source], findings: Sequence[Finding] = ()) -> Dataset:
        parts = [
            np.stack([np.full(len(source.container), number), np.arange(len(source.container))], axis=1)
            for number, source in enumerate(sources)
        ]
        return cls(tuple(sources), np.concatenate([np.empty((0, 2), np.int64), *parts]), tuple(findings))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        number, record = self.rows[index].tolist()
        container = self.sources[number].container
        with _READING:
            fields = container.record(record)
        return read_row(fields, container.origin(record), self.sources[number].options)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def origin(self, index: int) -> Origin:
        number, record = self.rows[index].tolist()
        return self.sources[number].container.origin(record)

    def select(self, indices: NDArray[Any]) -> Dataset:
        digests = None if self.digests is None else self.digests[indices]
        return replace(self, rows=self.rows[indices], digests=digests)

    def followed_by(self, other: Dataset) -> Dataset:
        later = other.rows + np.array([len(self.sources), 0])
        return Dataset(self.sources + other.sources, np.concatenate([self.rows, later]))

    def held_out_share(self, ratio: float, seed: int) -> NDArray[np.bool_]:
        """A mask that is True for a random fraction `ratio` of the rows, and for at least one row."""
        held_out = np.zeros(len(self), bool)
        held_out[np.random.RandomState(seed).permutation(len(self))[: max(1, round(ratio * len(self)))]] = True
        return held_out

    def split(self, ratio: float, seed: int) -> tuple[Dataset, Dataset]:
        """The remaining rows, and the randomly chosen held-out rows."""
        held_out = self.held_out_share(ratio, seed)
        return self.select(~held_out), self.select(held_out)

    def keys(self) -> NDArray[np.uint64]:
        """A key for each scanned row, derived from its content. Identical rows get different keys."""
        assert self.digests is not None
        order = np.argsort(self.digests, kind="stable")
        ranked = self.digests[order]
        keys = np.empty_like(ranked)
        keys[order] = ranked + (np.arange(len(ranked)) - np.searchsorted(ranked, ranked)).astype(np.uint64)
        return keys

    def resampled(self, seed: int) -> Dataset:
        """Repeat each source's rows sample_ratio times.

        The integer part of the ratio makes complete copies. The fractional part is sampled without replacement.
        """
        chosen = [np.empty(0, np.int64)]
        for number, source in enumerate(self.sources):
            rows = np.flatnonzero(self.rows[:, 0] == number)
            copies = int(source.sample_ratio)
            remainder = math.floor(round(len(rows) * source.sample_ratio, 6)) - copies * len(rows)
            chosen += [np.tile(rows, copies), np.random.RandomState([seed, number]).permutation(rows)[:remainder]]
        return self.select(np.concatenate(chosen))

    def without_task_template(self) -> Dataset:
        def plain(options: RowOptions) -> RowOptions:
            default = replace(options.templates, task_type=None)
            return replace(options, templates=default)

        return replace(self, sources=tuple(replace(s, options=plain(s.options)) for s in self.sources))

    def close(self) -> None:
        for source in self.sources:
            source.container.close()


def open_training_rows(config: DataConfig) -> Dataset:
    return _open(config, config.data_file_paths, config.image_folders, config.reward_method)


def open_held_out_rows(config: DataConfig) -> Dataset:
    files, methods = config.val_file_paths, config.reward_method
    if len(set(methods)) == 1:
        methods = methods[:1] * len(files)
    elif files and methods and len(methods) != len(files):
        raise InputError(
            "list-lengths-differ",
            f"The training files have different reward methods, which cannot be paired with {len(files)} "
            "held-out files.",
            "Pass one held-out file for each training file, in the same order.",
        )
    return _open(config, files, config.val_image_folders, methods, held_out=True)


def _open(
    config: DataConfig, names: list[str], folders: list[str], methods: list[str], held_out: bool = False
) -> Dataset:
    shared = _shared_options(config)
    has_template = bool(config.question_template or config.format_prompt)
    columns = ColumnChoice(config.prompt_key, config.answer_key, config.image_key, config.video_key, has_template)
    trained = {os.path.realpath(split_name(name)[0]) for name in config.data_file_paths}
    sources: list[Source] = []
    findings: list[Finding] = []
    for number, name in enumerate(names):
        if GeneratedRows.is_named(name) and not config.env_of_all_rows:
            raise InputError("setting-missing", "Generated rows have no prompt of their own.", "Add --env.", name)
        path, split = split_name(name)
        folder = Path(folders[number]).expanduser() if folders else None
        root = folder or (path if path.is_dir() else path.parent)
        own = config.data_options.get(name, FileOptions())
        options = replace(shared, media_root=str(root), method=methods[number] if methods else None)
        options, ratio = replace(options, system_message=own.system_message), own.sample_ratio
        reading = Reading(folder, columns)
        if is_dataset_list(path):
            if split:
                raise _no_splits_error(name)
            listed_sources = _listed_sources(path, options, reading, config.order_seed, findings)
            sources += [replace(source, sample_ratio=ratio) for source in listed_sources]
            continue
        for container in open_containers(name, findings, reading, held_out, os.path.realpath(path) in trained):
            if not is_meta(container):
                sources.append(Source(container, options, ratio))
                continue
            container.close()
            if isinstance(container, SelectedRows):
                raise _no_splits_error(name)
            for entry in read_meta(Path(container.name), findings):
                if entry.media_root and folder:
                    message = "The image folder has no effect on data sets that have a media_root."
                    findings.append(Finding("note", "setting-no-effect", message, "None needed.", container.name))
                root = entry.media_root or folder or entry.annotation.parent
                system = entry.system_message or options.system_message
                source_options = replace(options, media_root=str(root), system_message=system)
                listed = Reading(entry.media_root or folder, columns)
                sources += [
                    Source(one, source_options, entry.sample_ratio * ratio)
                    for one in open_containers(str(entry.annotation), findings, listed, held_out)
                ]
    for source in sources:
        if not len(source.container):
            raise InputError(
                "no-rows",
                "The file has no rows.",
                "Check that the file was written completely.",
                source.container.name,
            )
        if 0 < source.sample_ratio * len(source.container) < 1 and not held_out:
            message = f"With sample_ratio {source.sample_ratio}, none of this file's rows is used."
            findings.append(Finding("warning", "no-rows", message, "Raise sample_ratio.", source.container.name))
    return Dataset.of(sources, findings)


def _listed_sources(
    path: Path, options: RowOptions, reading: Reading, seed: int, findings: list[Finding]
) -> Iterator[Source]:
    templates = replace(options.templates, treat_all_as_vlm_r1=True)
    for number, listed in enumerate(read_dataset_list(path, findings)):
        container = open_data_file(listed.path, reading, findings)
        root = reading.image_folder or listed.path.parent
        source_options = replace(options, media_root=str(root), templates=templates)
        yield Source(SelectedRows(container, listed.rows(len(container), (seed, number))), source_options)


def _no_splits_error(name: str) -> InputError:
    fix = "Remove the @ suffix. To use part of the rows, set sample_ratio or sampling_strategy in the file."
    return InputError("bad-value", "A file that lists data sets has no splits or slices.", fix, name)


def _shared_options(config: DataConfig) -> RowOptions:
    format_prompt = None
    if name := config.format_prompt:
        format_prompt = FormatPrompt(TEMPLATES.get(name) or Path(name).expanduser())
    defaults = RowOptions()
    return RowOptions(
        method_by_source=config.reward_by_source,
        templates=Templates(config.question_template, config.task_type, format_prompt),
        prompt_keys=(config.prompt_key,) if config.prompt_key else defaults.prompt_keys,
        answer_keys=(config.answer_key,) if config.answer_key else defaults.answer_keys,
        answer_key_is_named=bool(config.answer_key),
        image_keys=(config.image_key,) if config.image_key else defaults.image_keys,
        video_keys=(config.video_key,) if config.video_key else defaults.video_keys,
        needs_labels=config.needs_labels,
        env=config.env_of_all_rows,
        env_classes=frozenset() if config.env else frozenset({*BUILT_IN, *config.env_classes}),
    )
