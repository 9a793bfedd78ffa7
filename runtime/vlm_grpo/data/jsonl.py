"""Random access to the lines of a JSONL file, at 16 bytes of memory per row."""

import codecs
import io
import json
import os
import tempfile
from array import array
from pathlib import Path
from typing import IO, Any

from vlm_grpo.core.files import text_encoding, unreadable
from vlm_grpo.core.findings import InputError, excerpt
from vlm_grpo.data.example import Origin

MAX_ROW_BYTES = 64 * 2**20
MAX_NESTING = 64


class JsonLines:
    def __init__(self, name: str, stream: IO[bytes], original_lines: "array[int] | None" = None) -> None:
        self.name, self._stream = name, stream
        self._offsets, self._lines = array("q"), array("q")
        offset, number = 0, 0
        while line := stream.readline(MAX_ROW_BYTES + 1):
            number += 1
            if len(line) > MAX_ROW_BYTES:
                stream.close()
                raise row_too_large(Origin(name, original_lines[number - 1] if original_lines else number))
            if line.removeprefix(codecs.BOM_UTF8).strip():
                self._offsets.append(offset)
                self._lines.append(number)
            offset += len(line)
        self._lines = original_lines or self._lines
        self._stamp = self._current_stamp()

    def __len__(self) -> int:
        return len(self._offsets)

    def origin(self, index: int) -> Origin:
        return Origin(self.name, self._lines[index])

    def record(self, index: int) -> Any:
        if self._current_stamp() != self._stamp:
            message = "The file changed while it was in use."
            raise InputError("data-changed", message, "Restore it, or start a new run.", self.name)
        self._stream.seek(self._offsets[index])
        return parse_json(self._stream.readline(), self.origin(index))

    def close(self) -> None:
        self._stream.close()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns


def open_as_utf8(path: Path) -> IO[bytes]:
    """Open the file, or a temporary UTF-8 copy if it is a pipe, is UTF-16 or UTF-32, or has CR line ends."""
    try:
        stream = path.open("rb", buffering=2**16)
    except OSError as error:
        raise unreadable(path, "data file", error) from error
    assert isinstance(stream, io.BufferedReader)
    head = stream.peek(4)
    encoding = text_encoding(head)
    old_mac = b"\r" in head and b"\n" not in head and b"\x00" not in head
    if encoding == "utf-8-sig" and stream.seekable() and not old_mac:
        return stream
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    with io.TextIOWrapper(stream, encoding) as text:
        try:
            while chunk := text.read(2**20):
                copy.write(chunk.encode())
        except UnicodeError as error:
            copy.close()
            message = f"The file is not valid {encoding.removesuffix('-sig')} text."
            raise InputError("bad-encoding", message, "Save it as UTF-8.", str(path)) from error
    copy.seek(0)
    return copy


def parse_json(raw: bytes, origin: Origin) -> Any:
    try:
        # Concatenated files can have a byte-order mark at the start of any line.
        text = raw.decode("utf-8-sig")
        value = json.loads(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        raise origin.error("bad-encoding", "The line is not UTF-8 text.", "Save the file as UTF-8.") from error
    except UnicodeEncodeError as error:
        message = "The line holds half of a surrogate pair, for example from an emoji that was cut in two."
        raise origin.error("bad-encoding", message, "Remove the lone \\ud... escape.") from error
    except json.JSONDecodeError as error:
        message = f"The line is not valid JSON at column {error.pos + 1}: {json_problem(error)}."
        fix = "Write one complete object per line, in double quotes, with backslashes doubled."
        raise origin.error("bad-json", message, fix) from error
    except ValueError as error:
        raise origin.error(
            "bad-json", "The line holds a number with too many digits.", "Put the number in quotes."
        ) from error
    except RecursionError as error:
        raise too_deep(origin) from error
    if text.count("[") + text.count("{") > MAX_NESTING and nesting(value) > MAX_NESTING:
        raise too_deep(origin)
    return value


def json_problem(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[max(0, error.pos - 200) : error.pos].rstrip(), error.doc[error.pos : error.pos + 40]
    if rest.startswith("```"):
        return "it has a Markdown fence"
    if rest.startswith(("//", "/*", "#")):
        return "it has a comment"
    if rest.strip() == "," or (before.endswith(",") and rest.startswith(("}", "]"))):
        return "it has a trailing comma"
    if error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip():
        return "it is cut short"
    return f"{error.msg.removesuffix(' at')} at {excerpt(rest.rstrip())}"


def nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def too_deep(origin: Origin) -> InputError:
    return origin.error("row-too-deep", f"The row is nested over {MAX_NESTING} levels deep.", "Flatten it.")


def row_too_large(origin: Origin) -> InputError:
    message = f"The row is over the limit of {MAX_ROW_BYTES >> 20} MiB."
    return origin.error("row-too-large", message, "Write one row per line, and keep large images in files.")
