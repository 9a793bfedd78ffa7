"""CSV and TSV files, as spreadsheets and labelling tools save them."""

import csv
import io
import itertools
import json
import string
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from vlm_grpo.core.findings import InputError, excerpt
from vlm_grpo.data.example import Origin
from vlm_grpo.data.jsonl import MAX_ROW_BYTES, JsonLines, parse_json
from vlm_grpo.data.labelled.tasks import CLASS_METHOD, LabelledRow, class_question

SPREADSHEET_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # the header is looked for in this many lines
_COLUMNS = {
    "prompt": ("prompt", "problem", "question", "query", "instruction"),
    "answer": (
        "answer",
        "solution",
        "label",
        "class",
        "category",
        "ground_truth",
        "choice",
        "completion",
        "response",
    ),
    "image": ("images", "image", "image_path", "image_file", "file_name", "filename", "filepath", "file", "path"),
    "video": ("videos", "video"),
}
_DEFAULT_KEYS = ("prompt", "answer", "images", "videos")  # EasyR1's configs name these for any data
_BOX_COLUMNS = {"xmin", "x_min", "x1", "bbox", "bbox_x"}
_FEW_CLASSES = 50


@dataclass(frozen=True)
class ColumnChoice:
    """What the settings say about a spreadsheet's columns."""

    prompt: str | None = None
    answer: str | None = None
    image: str | None = None
    video: str | None = None
    has_template: bool = False

    def find(self, header: Sequence[str]) -> dict[str, str]:
        """The header's name for each part of a row that it has."""
        by_name, found = {_plain(name): name for name in reversed(header)}, {}
        for part, usual in _COLUMNS.items():
            named = getattr(self, part)
            wanted = usual if named is None else (named, *usual) if named in _DEFAULT_KEYS else (named,)
            if column := next((by_name[_plain(name)] for name in wanted if _plain(name) in by_name), None):
                found[part] = column
        return found


class Spreadsheet:
    """Copies the rows once to a temporary file that allows random access."""

    def __init__(self, path: Path, stream: IO[bytes], choice: ColumnChoice, folder: Path | None) -> None:
        self.name, self._choice, self._root = str(path), choice, str(folder or path.parent)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))  # a cell may hold an image in base64
        copy, lines, labels = tempfile.TemporaryFile(), array("q"), set()  # noqa: SIM115 - closed in close()
        try:
            with io.TextIOWrapper(stream, "utf-8-sig") as text:
                for line, cells in self._rows_below_header(text):
                    lines.append(line)
                    copy.write(json.dumps(cells).encode() + b"\n")
                    if "prompt" not in self._columns:
                        labels.add(dict(zip(self._header, cells, strict=False)).get(self._columns["answer"], ""))
        except UnicodeDecodeError as error:
            fix = 'Save it as UTF-8. In Excel, choose "CSV UTF-8".'
            raise InputError("bad-encoding", "The file is not UTF-8 text.", fix, self.name) from error
        copy.seek(0)
        self._rows = JsonLines(self.name, copy, lines)
        self._question = None if "prompt" in self._columns else self._default_question(labels - {""})

    def __len__(self) -> int:
        return len(self._rows)

    def origin(self, index: int) -> Origin:
        return self._rows.origin(index)

    def record(self, index: int) -> LabelledRow:
        cells, origin = self._rows.record(index), self.origin(index)
        if any(cells[len(self._header) :]):
            message = f"The row has {len(cells)} cells, and the header has {len(self._header)}."
            raise origin.error("bad-row", message, "Put double quotes around each cell that holds the separator.")
        columns = {name: cell for name, cell in itertools.zip_longest(self._header, cells, fillvalue="") if name}
        parts = {part: columns[name] for part, name in self._columns.items()}
        for part in ("answer", "prompt") if "prompt" in parts else ("answer",):
            if not parts[part]:
                raise origin.error("bad-row", f"The cell {self._columns[part]!r} is empty.", "Fill it in.")
        images, videos = (_paths(parts.get(part, ""), origin) for part in ("image", "video"))
        if "prompt" not in parts and not images and not videos:
            raise origin.error("bad-row", "The row names no image.", "Fill in its path, or remove the row.")
        taken = {name for part, name in self._columns.items() if part != "answer"}
        return LabelledRow(
            parts["prompt"] + _options(columns) if self._question is None else self._question,
            parts["answer"],
            images,
            videos,
            self._root,
            CLASS_METHOD if self._question else None,
            has_default_question=bool(self._question),
            columns={name: cell for name, cell in columns.items() if name not in taken},
            keys_read=frozenset(getattr(self._choice, part) or name for part, name in self._columns.items()),
        )

    def close(self) -> None:
        self._rows.close()

    def _rows_below_header(self, text: IO[str]) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with its first line."""
        first_lines = list(itertools.islice(text, _TITLE_LINES))
        above, delimiter = self._find_header(first_lines)
        lines = itertools.chain(first_lines[above:], text)
        reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), above + 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and cells != self._header:  # joined files repeat their header
                    yield line, cells
                line = above + reader.line_num + 1
        except csv.Error as error:
            fix = 'Put a cell that holds a double quote in double quotes, and double the inner ones: "5"" disk".'
            raise InputError(
                "bad-row", f"The row's quotes cannot be read ({error}).", fix, self.name, line
            ) from error

    def _find_header(self, lines: list[str]) -> tuple[int, str]:
        """Returns the number of lines above the header, and the delimiter."""
        candidates = [
            (
                number,
                delimiter,
                [
                    cell.strip()
                    for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                ],
            )
            for number, line in enumerate(lines)
            for delimiter in _DELIMITERS
        ]
        for number, delimiter, header in candidates:
            self._header, self._columns = header, self._choice.find(header)
            if "answer" in self._columns and len(set(self._columns.values())) > 1:
                self._check_header(Origin(self.name, number + 1))
                return number, delimiter
        if not any(any(header) for _, _, header in candidates):
            raise InputError("no-rows", "The file has no rows.", "Check that it was saved completely.", self.name)
        number, _, header = max(
            candidates, key=lambda one: (len(self._choice.find(one[2])), sum(map(bool, one[2])))
        )
        message = (
            f"No header names the answers, and the questions or images. This line has {excerpt(header, 200)}."
        )
        fix = "Add a header such as image,question,answer. Or set --answer_key, --prompt_key and --image_key."
        raise Origin(self.name, number + 1).error("bad-row", message, fix)

    def _check_header(self, origin: Origin) -> None:
        names = [_plain(name) for name in self._header if name]
        for column in self._columns.values():
            if names.count(_plain(column)) > 1:
                raise origin.error("bad-row", f"Two columns are named {column!r}.", "Rename one of them.")
        for part in _COLUMNS.keys() - self._columns.keys():
            if (named := getattr(self._choice, part)) not in (None, *_DEFAULT_KEYS):
                message = f"There is no column {named!r}. The columns are {excerpt(self._header, 200)}."
                raise origin.error("bad-row", message, f"Correct --{part}_key.")
        if "prompt" not in self._columns and _BOX_COLUMNS & set(names):
            message = "The file has a row for each box, and such a file is not read as detections."
            raise origin.error("bad-row", message, "Export the labels as COCO JSON or for YOLO.")

    def _default_question(self, labels: set[str]) -> str:
        if len(labels) <= max(_FEW_CLASSES, len(self) // 2):
            return class_question(labels, "image" if "image" in self._columns else "video")
        if self._choice.has_template:
            return ""
        self.close()
        message = (
            f"The file has no column of questions, and its {len(labels):,} different answers are not classes."
        )
        fix = (
            "Name the column in --prompt_key, or ask in a template: --question_template '{Question}Read the text.'"
        )
        raise InputError("setting-missing", message, fix, self.name)


def is_spreadsheet(path: Path, head: bytes) -> bool:
    """Excel saves tab-separated text as .txt."""
    is_json = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"["))
    return path.suffix.lower() in SPREADSHEET_SUFFIXES or (
        path.suffix.lower() == ".txt" and b"\t" in head and not is_json
    )


def _plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _paths(cell: str, origin: Origin) -> list[str]:
    return parse_json(cell.encode(), origin) if cell.startswith('["') or cell == "[]" else [cell] if cell else []


def _options(columns: dict[str, str]) -> str:
    """The lettered options of a multiple-choice question, from the columns A, B, C and so on."""
    letters = list(itertools.takewhile(columns.__contains__, string.ascii_uppercase))
    return "".join(f"\n{letter}. {columns[letter]}" for letter in letters if columns[letter] and len(letters) > 1)
