"""SHA-256 of a checkpoint's files, as `sha256sum` gives it. No torch."""

import hashlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def file_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def checksums_of(folder: Path, names: Collection[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(file_checksum, (folder / name for name in names)), strict=True))


def changed_files(folder: Path, checksums: Mapping[str, str]) -> list[str]:
    """Those that are there, and no longer hold what was written."""
    present = [name for name in checksums if (folder / name).is_file()]
    return [name for name, found in checksums_of(folder, present).items() if found != checksums[name]]
