"""Which files of a folder an export wrote, so that the user's are neither deleted nor uploaded. No torch."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from vlm_grpo.export.stored_json import optional_object, write_object

LIST_FILE = ".vlm_grpo_files.json"
_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 4096
_LOADED_SUFFIXES = (".safetensors", ".json", ".jinja")


def sampled_digest(files: Sequence[Path]) -> str:
    """Of small files whole, and of large ones in evenly spread blocks."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                stream.seek(offset)
                digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def write_list(folder: Path) -> None:
    write_object(folder / LIST_FILE, {entry.name: _mark(entry) for entry in sorted(folder.iterdir())})


def read_list(folder: Path) -> dict[str, str]:
    return optional_object(folder / LIST_FILE)


def move_users_files(old: Path, new: Path) -> None:
    """Leaves in `old` only what its export wrote, unchanged."""
    listed = read_list(old)
    # Longest first, so that a new NAME.earlier does not take the name of an old one.
    for entry in sorted(old.iterdir(), key=lambda entry: -len(entry.name)):
        if entry.name == LIST_FILE or (entry.name in listed and listed[entry.name] == _mark(entry)):
            continue
        # Under its own name, a file of the earlier model could be loaded with the new one.
        is_of_model = entry.name in listed if listed else entry.suffix in _LOADED_SUFFIXES
        name = f"{entry.name}.earlier" if is_of_model else entry.name
        while os.path.lexists(new / name):
            name += ".earlier"
        entry.rename(new / name)


def _mark(entry: Path) -> str:
    files = [path for path in (entry, *sorted(entry.rglob("*"))) if path.is_file()]
    return f"{sum(file.stat().st_size for file in files)} {sampled_digest(files)}"
