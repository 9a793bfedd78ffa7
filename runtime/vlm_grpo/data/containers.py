"""From a name in the settings to the files behind it, whatever their kind."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from vlm_grpo.data.example import Origin
from vlm_grpo.data.generated import GeneratedRows
from vlm_grpo.data.json_values import as_json_lines
from vlm_grpo.data.jsonl import JsonLines, open_as_utf8
from vlm_grpo.data.splits import SplitPart, parse_split
from vlm_grpo.data.tables import DatasetRows, ParquetRows, is_saved_dataset
from vlm_grpo.findings import Finding, InputError, Level, excerpt

_DATA_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json")
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json")
_SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|test|dev|eval)(?![a-z])")
_HELD_OUT_SPLITS = ["validation", "val", "valid", "dev", "eval", "test"]
_HEAD_BYTES = 2**16


class Container(Protocol):
    """Records by position, read from disk when asked for."""

    name: str

    def __len__(self) -> int: ...
    def origin(self, index: int) -> Origin: ...
    def record(self, index: int) -> Any: ...
    def close(self) -> None: ...


class SelectedRows:
    """Some of a container's records. Each keeps its own origin."""

    def __init__(self, container: Container, indices: Sequence[int]) -> None:
        self.name, self._container, self._indices = container.name, container, indices

    def __len__(self) -> int:
        return len(self._indices)

    def origin(self, index: int) -> Origin:
        return self._container.origin(self._indices[index])

    def record(self, index: int) -> Any:
        return self._container.record(self._indices[index])

    def close(self) -> None:
        self._container.close()


def split_name(name: str) -> tuple[Path, str | None]:
    """`path@split`. A path that exists is taken whole, even with an @ in it."""
    whole = Path(name).expanduser()
    source, _, split = name.rpartition("@")
    if whole.exists() or not source or "/" in split or split.endswith(_DATA_SUFFIXES):
        return whole, None
    return Path(source).expanduser(), split


def open_containers(
    name: str, findings: list[Finding], held_out: bool = False, is_trained_on: bool = False
) -> list[Container]:
    """`is_trained_on`: the training rows come from the same data set, so its split `train` is not held out."""
    path, text = split_name(name)
    if GeneratedRows.is_named(name):
        return [GeneratedRows(name, held_out)]
    containers = []
    for part in parse_split(text, name):
        whole: list[Container]
        if is_saved_dataset(path) or is_hub_name(path):
            whole = [_open_dataset(path, part.split, held_out, is_trained_on, findings)]
        else:
            whole = _open_files(path, part.split, held_out, findings)
        containers += _sliced(whole, part, name) if part.is_slice else whole
    return containers


def _open_files(path: Path, split: str | None, held_out: bool, findings: list[Finding]) -> list[Container]:
    if path.is_dir():
        return [open_file(file) for file in _files_of_split(path, split, held_out, findings)]
    if split not in (None, "train") and path.exists():
        fix = f"Remove @{split}. For a part of the file, write a slice such as @train[:90%]."
        raise InputError("bad-value", f"A single file has no split {excerpt(split)}.", fix, str(path))
    return [open_file(path)]


def _open_dataset(
    path: Path, split: str | None, held_out: bool, is_trained_on: bool, findings: list[Finding]
) -> DatasetRows:
    held_out_splits = _HELD_OUT_SPLITS if is_trained_on else [*_HELD_OUT_SPLITS, "train"]
    rows = DatasetRows(str(path), split or (held_out_splits if held_out else "train"))
    if held_out and not split and rows.has_splits:
        message, fix = f"The held-out rows are the split {rows.split!r}.", "NAME@SPLIT names another."
        is_doubtful = rows.split == "train" and not is_trained_on  # otherwise the overlap gets the warning
        level: Level = "warning" if is_doubtful else "note"
        findings.append(Finding(level, "settings-inferred", message, fix, str(path)))
    elif split not in (None, "train") and not rows.has_splits:
        message = f"@{split} has no effect: the folder holds one data set without splits, and all of it is read."
        fix = "Remove it. For a part of the rows, write a slice such as @train[:90%]."
        findings.append(Finding("warning", "setting-no-effect", message, fix, str(path)))
    return rows


def _sliced(containers: list[Container], part: SplitPart, name: str) -> list[Container]:
    """A slice counts through the split's files in order."""
    count = sum(map(len, containers))
    wanted, first = part.rows(count), 0
    selected: list[Container] = []
    for container in containers:
        own = range(max(0, wanted.start - first), min(len(container), wanted.stop - first))
        first += len(container)
        if own:
            selected.append(SelectedRows(container, own))
        else:
            container.close()
    if not selected:
        raise InputError("no-rows", f"The slice takes none of the {count:,} rows.", "Widen it.", name)
    return selected


def open_file(path: Path) -> Container:
    """By its first bytes, since files are often misnamed."""
    stream = open_as_utf8(path)
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    if head.startswith(b"PAR1"):
        stream.close()
        return ParquetRows(path)
    _refuse_other_formats(head, path, stream)
    if _spans_lines(head.removeprefix(b"\xef\xbb\xbf").lstrip(), path):
        return JsonLines(str(path), *as_json_lines(stream, str(path)))
    return JsonLines(str(path), stream)


def _refuse_other_formats(head: bytes, path: Path, stream: IO[bytes]) -> None:
    if head.startswith(b"version https://git-lfs"):
        problem, fix = "is a Git LFS pointer, not the data", "Run `git lfs pull`."
    elif head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        problem, fix = "is compressed", "Unpack it."
    elif b"\x00" in head[:4]:
        problem, fix = "is binary, or UTF-16 without a byte-order mark", "Save it as UTF-8."
    elif path.suffix.lower() in (".csv", ".tsv", ".yaml", ".yml"):
        problem, fix = f"is {path.suffix[1:].upper()}", "Convert it to JSONL, a JSON array or Parquet."
    else:
        return
    stream.close()
    raise InputError("file-unreadable", f"The file {problem}.", fix, str(path))


def _spans_lines(head: bytes, path: Path) -> bool:
    first_line, newline, _ = head.partition(b"\n")
    if head.startswith(b"[") or first_line.strip() == b"{":
        return True
    if path.suffix.lower() != ".json" or not newline:
        return False
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        return True
    return False


def is_hub_name(path: Path) -> bool:
    looks_like_one = re.fullmatch(r"[\w.-]+/[\w.-]+", str(path)) and path.suffix.lower() not in _DATA_SUFFIXES
    return bool(looks_like_one) and not path.parent.exists()


def _files_of_split(folder: Path, split: str | None, held_out: bool, findings: list[Finding]) -> list[Path]:
    """The files named for the split, at most one folder down; by default, else those named for no split."""
    found = [
        path
        for path in sorted([*folder.glob("*"), *folder.glob("*/*")])
        if path.suffix.lower() in _DATA_SUFFIXES and path.name not in _NOT_ROWS
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    names = {path: str(path.relative_to(folder)) for path in found}
    wanted = [split] if split else _HELD_OUT_SPLITS if held_out else ["train"]
    matches = (
        [path for path in found if re.search(rf"(?<![a-z]){re.escape(one.lower())}(?![a-z])", names[path].lower())]
        for one in wanted
    )
    chosen = next(filter(None, matches), [])
    if not chosen and split in (None, "train"):
        chosen = [path for path in found if not _SPLIT.search(names[path].lower())]
    if not chosen:
        message = f"The folder has no JSONL, JSON or Parquet file for the split {wanted[0]!r}."
        fix = f"Name a file or a @split. It has: {', '.join(list(names.values())[:8]) or 'none'}."
        raise InputError("no-rows", message, fix, str(folder))
    # A .json beside other files of rows is a stray one, such as statistics, unless it is an array.
    chosen = [path for path in chosen if path.suffix.lower() != ".json" or _is_array(path)] or chosen
    if left_out := [name for path, name in names.items() if path not in chosen]:
        message = f"Read {len(chosen)} of the folder's files, and not: {', '.join(left_out[:8])}."
        findings.append(
            Finding("note", "files-left-out", message, "Name any that belong by their paths.", str(folder))
        )
    return chosen


def _is_array(path: Path) -> bool:
    with open_as_utf8(path) as stream:
        return stream.read(256).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"[")
