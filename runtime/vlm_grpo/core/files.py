"""Reading text files in the common Unicode encodings, and writing files that survive a crash."""

import codecs
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vlm_grpo.core.findings import InputError

FORMAT_VERSION = 1  # of every file whose format has not changed since the first release
NEWEST_VERSION = 2


def require_known_version(version: int, path: Path) -> None:
    if version > NEWEST_VERSION:
        message = f"The file has format version {version}, but this vlm-grpo reads only up to {NEWEST_VERSION}."
        raise InputError("format-too-new", message, "Upgrade vlm-grpo.", str(path))


MAX_TEXT_FILE_BYTES = 8 * 2**20


def text_encoding(head: bytes) -> str:
    """The codec that matches the file's byte-order mark, or UTF-8 if the file has no mark."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path, what: str) -> str:
    """Read a small user file, such as a config. `what` names the file in error messages."""
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_TEXT_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(path, what, error) from error
    if len(raw) > MAX_TEXT_FILE_BYTES:
        message = f"The {what} is over the limit of {MAX_TEXT_FILE_BYTES >> 20} MiB."
        raise InputError("file-too-large", message, "Check that this is the intended file.", str(path))
    try:
        return raw.decode(text_encoding(raw)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        message = f"The {what} is not UTF-8 text."
        raise InputError("bad-encoding", message, "Save it as UTF-8.", str(path), line) from error


def unreadable(path: Path, what: str, error: OSError) -> InputError:
    return InputError(
        "file-missing" if isinstance(error, FileNotFoundError) else "file-unreadable",
        f"Cannot read the {what}: {error.strerror}.",
        f"Check the path and its permissions. Relative paths start at {Path.cwd()}.",
        str(path),
    )


def write_atomically(path: Path, content: bytes | str | Iterable[str]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    if isinstance(content, bytes):
        partial.write_bytes(content)
    else:
        with partial.open("w", encoding="utf-8") as stream:
            stream.writelines([content] if isinstance(content, str) else content)
    flush_to_disk(partial)
    partial.replace(path)


def copy_folder_permissions(path: Path) -> None:
    """Copy the folder's read and write permissions to the file.

    safetensors ignores the umask, so other users could not otherwise read the files that it writes.
    """
    with suppress(OSError):  # some network file systems do not support chmod; the file is still valid
        path.chmod(path.parent.stat().st_mode & 0o666)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
