"""Opens the files or data sets that a data path in the settings refers to, in any supported format."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol

from vlm_grpo.config.yaml_file import YAML_SUFFIXES
from vlm_grpo.core.findings import Finding, InputError, Level, excerpt
from vlm_grpo.data.example import Origin
from vlm_grpo.data.generated import GeneratedRows
from vlm_grpo.data.json_values import as_json_lines
from vlm_grpo.data.jsonl import JsonLines, open_as_utf8
from vlm_grpo.data.labelled.class_folders import open_class_folders
from vlm_grpo.data.labelled.coco import CocoDetections, read_coco
from vlm_grpo.data.labelled.spreadsheet import SPREADSHEET_SUFFIXES, ColumnChoice, Spreadsheet, is_spreadsheet
from vlm_grpo.data.labelled.yolo import is_yolo, open_yolo
from vlm_grpo.data.tables import DatasetRows, ParquetRows, is_saved_dataset

# Splits and slices: the text after the @ of a data path, in the syntax of the `datasets` library. This module has
# its own parser, because JSONL rows are read without that library.

_BOUND = r"(-?\d[\d_]{0,17}%?)?"
_PART = re.compile(rf"([^\[\]]+)(?:\[{_BOUND}:{_BOUND}\](?:\((closest|pct1_dropremainder)\))?)?")
_SPLIT_SYNTAX_FIX = "Write it as train, train[:90%], train[100:200] or train[:10%]+test, in quotes for the shell."


@dataclass(frozen=True)
class SplitPart:
    split: str | None = None  # None selects the default split for training rows or for held-out rows
    start: int | None = None
    stop: int | None = None
    in_percent: bool = False
    equal_percents: bool = False  # each 1% has the same number of rows, and the remainder is dropped

    @property
    def is_slice(self) -> bool:
        return self.start is not None or self.stop is not None

    def rows(self, count: int) -> range:
        """The indices that this part selects from a split of `count` rows."""

        def row(bound: int | None) -> int | None:
            if bound is None or not self.in_percent:
                return bound
            return bound * (count // 100) if self.equal_percents else round(bound * count / 100)

        return range(count)[row(self.start) : row(self.stop)]


def parse_split(text: str | None, name: str) -> list[SplitPart]:
    return [_part(part.strip(), name) for part in text.split("+")] if text else [SplitPart()]


def _part(text: str, name: str) -> SplitPart:
    def split_error(problem: str) -> InputError:
        return InputError("bad-value", f"The split {excerpt(text)} {problem}.", _SPLIT_SYNTAX_FIX, name)

    if not (match := _PART.fullmatch(text)):
        raise split_error("cannot be parsed")
    start, stop = (int(re.sub("[_%]", "", bound)) if bound else None for bound in (match[2], match[3]))
    in_percent = "%" in f"{match[2]}{match[3]}"  # one % sign applies to both bounds, as in train[10:20%]
    if in_percent and max(abs(start or 0), abs(stop or 0)) > 100:
        raise split_error("goes past 100%")
    return SplitPart(match[1], start, stop, in_percent, match[4] == "pct1_dropremainder")


_DATA_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json")
_FILE_SUFFIXES = _DATA_SUFFIXES + SPREADSHEET_SUFFIXES + YAML_SUFFIXES
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json")
_SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|test|dev|eval)(?![a-z])")
_HELD_OUT_SPLITS = ["validation", "val", "valid", "dev", "eval", "test"]
_YOLO_FILES = ("data.yaml", "data.yml", "dataset.yaml")
_HEAD_BYTES = 2**16


class Container(Protocol):
    """Random access to records, which are read from disk on demand."""

    name: str

    def __len__(self) -> int: ...
    def origin(self, index: int) -> Origin: ...
    def record(self, index: int) -> Any: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Reading:
    """The settings that COCO, YOLO and spreadsheets need as they are opened."""

    image_folder: Path | None = None
    columns: ColumnChoice = field(default_factory=ColumnChoice)


class SelectedRows:
    """A subset of a container's records. Each record keeps its original file and line."""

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
    """Separate `path@split` into its parts.

    If the complete name is an existing path, any @ is part of the path.
    """
    full_path = Path(name).expanduser()
    source, _, split = name.rpartition("@")
    if full_path.exists() or not source or "/" in split or split.endswith(_FILE_SUFFIXES):
        return full_path, None
    return Path(source).expanduser(), split


def open_containers(
    name: str, findings: list[Finding], reading: Reading, held_out: bool = False, is_trained_on: bool = False
) -> list[Container]:
    """Open the containers of one data path.

    `is_trained_on` means that the training rows come from the same data set. In that case its `train` split is not
    one of the default held-out splits.
    """
    path, text = split_name(name)
    if GeneratedRows.is_named(name):
        return [GeneratedRows(name, held_out)]
    containers = []
    for part in parse_split(text, name):
        unsliced: list[Container]
        if is_saved_dataset(path) or is_hub_name(path):
            unsliced = [_open_dataset(path, part.split, held_out, is_trained_on, findings)]
        else:
            unsliced = _open_files(path, part.split, held_out, reading, findings)
        containers += _sliced(unsliced, part, name) if part.is_slice else unsliced
    return containers


def _open_files(
    path: Path, split: str | None, held_out: bool, reading: Reading, findings: list[Finding]
) -> list[Container]:
    if path.is_dir():
        return _open_folder(path, split, held_out, reading, findings)
    if is_yolo(path):
        return [open_yolo(path, split, held_out, reading.image_folder, findings)]
    if split not in (None, "train") and path.exists():
        fix = f"Remove @{split}. To use part of the file, write a slice such as @train[:90%]."
        raise InputError("bad-value", f"A single file has no split {excerpt(split)}.", fix, str(path))
    return [open_data_file(path, reading, findings)]


def _open_folder(
    folder: Path, split: str | None, held_out: bool, reading: Reading, findings: list[Finding]
) -> list[Container]:
    """Tries JSON and Parquet files, a YOLO data.yaml, spreadsheets, and a folder for each class, in this order."""
    if not (files := _data_files(folder, _DATA_SUFFIXES)):
        if yolo := next(filter(is_yolo, (folder / name for name in _YOLO_FILES)), None):
            return [open_yolo(yolo, split, held_out, reading.image_folder, findings)]
        files = _data_files(folder, SPREADSHEET_SUFFIXES)
    if not files and (classes := open_class_folders(folder, split, held_out, findings)):
        if reading.image_folder and reading.image_folder != folder:
            message = "The image folder has no effect: the images are in the folders of their classes."
            findings.append(Finding("note", "setting-no-effect", message, "None needed.", str(folder)))
        return [classes]
    chosen = _files_of_split(folder, files, split, held_out, findings)
    return [open_data_file(file, reading, findings) for file in chosen]


def _open_dataset(
    path: Path, split: str | None, held_out: bool, is_trained_on: bool, findings: list[Finding]
) -> DatasetRows:
    held_out_splits = _HELD_OUT_SPLITS if is_trained_on else [*_HELD_OUT_SPLITS, "train"]
    rows = DatasetRows(str(path), split or (held_out_splits if held_out else "train"))
    if held_out and not split and rows.has_splits:
        message = f"The held-out rows come from the split {rows.split!r}."
        fix = "To use another split, write NAME@SPLIT."
        # If the data set is also trained on, the overlap check gives the warning instead.
        is_doubtful = rows.split == "train" and not is_trained_on
        level: Level = "warning" if is_doubtful else "note"
        findings.append(Finding(level, "settings-inferred", message, fix, str(path)))
    elif split not in (None, "train") and not rows.has_splits:
        message = f"@{split} has no effect: the folder holds one data set without splits, and all of it is read."
        fix = "Remove the split name. To use part of the rows, write a slice such as @train[:90%]."
        findings.append(Finding("warning", "setting-no-effect", message, fix, str(path)))
    return rows


def _sliced(containers: list[Container], part: SplitPart, name: str) -> list[Container]:
    """Apply a slice to the rows of all the split's files, concatenated in order."""
    count = sum(map(len, containers))
    wanted, first = part.rows(count), 0
    selected: list[Container] = []
    for container in containers:
        indices = range(max(0, wanted.start - first), min(len(container), wanted.stop - first))
        first += len(container)
        if indices:
            selected.append(SelectedRows(container, indices))
        else:
            container.close()
    if not selected:
        raise InputError("no-rows", f"The slice selects none of the {count:,} rows.", "Widen the slice.", name)
    return selected


def open_data_file(path: Path, reading: Reading, findings: list[Finding]) -> Container:
    """Open a file of training rows, which may also be a spreadsheet or COCO annotations."""
    stream, head = _opened(path)
    try:
        if is_spreadsheet(path, head) and not head.startswith(b"PAR1"):
            _refuse_binary(head, path, stream)
            return Spreadsheet(path, stream, reading.columns, reading.image_folder)
        content = read_coco(stream, head, path)
    except InputError:
        stream.close()
        raise
    if content is None:
        return _open_records(path, stream, head)
    stream.close()
    return CocoDetections(path, content, reading.image_folder, findings)


def open_file(path: Path) -> Container:
    """Open a file of JSON or Parquet records."""
    return _open_records(path, *_opened(path))


def _opened(path: Path) -> tuple[IO[bytes], bytes]:
    stream = open_as_utf8(path)
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    return stream, head


def _open_records(path: Path, stream: IO[bytes], head: bytes) -> Container:
    """Detect the format from the file's first bytes, because file extensions are often wrong."""
    if head.startswith(b"PAR1"):
        stream.close()
        return ParquetRows(path)
    _refuse_binary(head, path, stream)
    if path.suffix.lower() in SPREADSHEET_SUFFIXES + YAML_SUFFIXES:
        stream.close()
        fix = "Convert it to JSONL, a JSON array or Parquet."
        raise InputError("file-unreadable", f"The file is {path.suffix[1:].upper()}.", fix, str(path))
    if _spans_lines(head.removeprefix(b"\xef\xbb\xbf").lstrip(), path):
        return JsonLines(str(path), *as_json_lines(stream, str(path)))
    return JsonLines(str(path), stream)


def _refuse_binary(head: bytes, path: Path, stream: IO[bytes]) -> None:
    if head.startswith(b"version https://git-lfs"):
        problem, fix = "is a Git LFS pointer, not the data", "Run `git lfs pull`."
    elif path.suffix.lower() in (".xlsx", ".xls", ".ods") and head.startswith((b"PK", b"\xd0\xcf")):
        problem, fix = "is a workbook", "Save the sheet as CSV UTF-8."
    elif head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        problem, fix = "is compressed", "Unpack it."
    elif b"\x00" in head[:4]:
        problem, fix = "is binary, or UTF-16 without a byte-order mark", "Save it as UTF-8."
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
    looks_like_one = re.fullmatch(r"[\w.-]+/[\w.-]+", str(path)) and path.suffix.lower() not in _FILE_SUFFIXES
    return bool(looks_like_one) and not path.parent.exists()


def _data_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files in the folder and in its direct subfolders."""
    return [
        path
        for path in sorted([*folder.glob("*"), *folder.glob("*/*")])
        if path.suffix.lower() in suffixes and path.name not in _METADATA_FILES
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def _files_of_split(
    folder: Path, found: list[Path], split: str | None, held_out: bool, findings: list[Finding]
) -> list[Path]:
    """The files whose paths contain the split's name.

    If no path matches and `split` is None or "train", returns the files whose paths contain no split name.
    """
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
        message = f"The folder has no JSONL, JSON, Parquet or CSV file for the split {wanted[0]!r}."
        present = ", ".join(list(names.values())[:8]) or "none"
        fix = f"Pass a file, or add @SPLIT to the path. The folder's data files: {present}."
        raise InputError("no-rows", message, fix, str(folder))
    # If there are other data files, skip each .json file that is not an array. Such a file usually holds something
    # other than rows, such as statistics.
    chosen = [path for path in chosen if path.suffix.lower() != ".json" or _is_array(path)] or chosen
    if left_out := [name for path, name in names.items() if path not in chosen]:
        message = f"Read {len(chosen)} of the folder's files, and left out: {', '.join(left_out[:8])}."
        findings.append(
            Finding(
                "note", "files-left-out", message, "To read a file that was left out, pass its path.", str(folder)
            )
        )
    return chosen


def _is_array(path: Path) -> bool:
    with open_as_utf8(path) as stream:
        return stream.read(256).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"[")
