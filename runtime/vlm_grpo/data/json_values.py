"""Incremental reading of a JSON array, or of JSON objects that span several lines."""

import io
import json
import re
import tempfile
from array import array
from collections.abc import Iterator
from typing import IO

from vlm_grpo.core.findings import InputError
from vlm_grpo.data.example import Origin
from vlm_grpo.data.jsonl import MAX_ROW_BYTES, json_problem, row_too_large, too_deep

_CHUNK = 2**20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def as_json_lines(stream: IO[bytes], name: str) -> tuple[IO[bytes], "array[int]"]:
    """Return a temporary file with one value per line, and each value's first line number in the original file."""
    copy, lines = tempfile.TemporaryFile(), array("q")  # noqa: SIM115 - the caller closes it
    try:
        with io.TextIOWrapper(stream, "utf-8-sig") as text:
            for line, value in _Reader(text, name).values():
                lines.append(line)
                copy.write(value.replace("\n", " ").encode() + b"\n")
    except UnicodeDecodeError as error:
        raise InputError("bad-encoding", "The file is not UTF-8 text.", "Save it as UTF-8.", name) from error
    copy.seek(0)
    return copy, lines


class _Reader:
    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def values(self) -> Iterator[tuple[int, str]]:
        in_array = False
        while start := self._next_character():
            if start == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._position + 1)
                continue
            end = self._end_of_value()
            yield self._line, self._buffer[self._position : end]
            self._advance(end)
        if in_array:
            raise self._origin().error(
                "bad-json", "The array is never closed.", "The file was cut short; copy it again."
            )

    def _next_character(self) -> str:
        while True:
            gap = _BETWEEN_VALUES.match(self._buffer, self._position)
            assert gap is not None
            self._advance(gap.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _end_of_value(self) -> int:
        while True:
            try:
                return self._decoder.raw_decode(self._buffer, self._position)[1]
            except RecursionError as error:
                raise too_deep(self._origin()) from error
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                if may_be_cut and len(self._buffer) - self._position > MAX_ROW_BYTES:
                    raise row_too_large(self._origin()) from error
                if not (may_be_cut and self._read_more()):
                    fix = "Use double quotes and doubled backslashes, with no comments or trailing commas."
                    raise InputError(
                        "bad-json", f"This is not valid JSON: {json_problem(error)}.", fix, self._name, line
                    ) from error
            except ValueError as error:
                raise self._origin().error(
                    "bad-json", "A number has too many digits.", "Put the number in quotes."
                ) from error

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        more = self._text.read(max(_CHUNK, len(rest)))
        self._buffer, self._position = rest + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _origin(self) -> Origin:
        return Origin(self._name, self._line)
