"""Copies the small files that settings name to the nodes that do not have them. Does not import torch."""

import ast
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_grpo.core.findings import InputError

MAX_BYTES = 16 * 2**20
_CODE = ("reward_funcs", "model_adapter", "env", "env_classes")  # FILE.py or FILE.py:name
_TEXT = ("chat_template", "format_prompt", "deepspeed")  # a file, or the name of something built in
_CACHE = "~/.cache/vlm-grpo/shipped"


@dataclass(frozen=True)
class Shipment:
    path: str  # as written in the setting
    content: bytes
    beside: dict[str, bytes]  # the modules in its folder that it imports
    # This is the same for each launch of a run, because resuming needs the settings that the checkpoint has.
    destination: str

    def is_here(self) -> bool:
        return all(os.access(path, os.R_OK) and path.read_bytes() == data for path, data in self._at(self.path))

    def unpack(self) -> None:
        for path, data in self._at(self.destination):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

    def _at(self, place: str) -> list[tuple[Path, bytes]]:
        path = Path(place).expanduser().resolve()
        return [(path, self.content), *((path.parent / name, data) for name, data in self.beside.items())]


def shipments(settings: Mapping[str, Any]) -> list[Shipment]:
    """A file that is missing here may still be on the nodes, so it is left for the ranks to report."""
    named = {_file_in(name, word) for name in _CODE + _TEXT for word in _words(settings.get(name))}
    files = sorted(path for path in named if path and os.path.isfile(os.path.expanduser(path)))
    return [_shipment(path, str(settings["output_dir"])) for path in files]


def redirected(settings: Mapping[str, Any], shipped: Sequence[Shipment]) -> dict[str, Any]:
    """The settings that change when these files are read from their destinations."""
    destinations = {shipment.path: shipment.destination for shipment in shipped}
    changes = {}
    for name in _CODE + _TEXT:
        words = _words(settings.get(name))
        paths = [_file_in(name, word) for word in words]
        moved = [destinations.get(path, path) + word[len(path) :] for word, path in zip(words, paths, strict=True)]
        if moved != words:
            changes[name] = _shaped_like(settings[name], moved)
    return changes


def _words(value: Any) -> list[str]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [value] if isinstance(value, str) else []


def _shaped_like(value: Any, words: list[str]) -> Any:
    if isinstance(value, dict):
        return dict(zip(value, words, strict=True))
    return words if isinstance(value, list) else words[0]


def _file_in(name: str, word: str) -> str:
    if name in _TEXT:
        return word
    match = re.fullmatch(r"(.+\.py)(:[^:]*)?", word)
    return match[1] if match else ""


def _shipment(written: str, output_dir: str) -> Shipment:
    path = Path(written).expanduser().resolve()
    files: dict[Path, bytes] = {}
    pending, size = [path], 0
    while pending:
        if (file := pending.pop()) in files:
            continue
        if (size := size + file.stat().st_size) > MAX_BYTES:
            message = (
                f"This file and the modules that it imports exceed {MAX_BYTES >> 20} MiB, which is the limit for "
                "copying files to nodes."
            )
            raise InputError("file-too-large", message, "Install those modules on every node.", written)
        files[file] = file.read_bytes()
        if file.suffix == ".py":
            pending += _imported(files[file], path.parent)
    content = files.pop(path)
    folder = hashlib.sha256(os.fsencode(f"{output_dir}\0{path.parent}")).hexdigest()[:16]
    beside = {str(file.relative_to(path.parent)): data for file, data in files.items()}
    return Shipment(written, content, beside, f"{_CACHE}/{folder}/{Path(written).name}")


def _imported(source: bytes, folder: Path) -> Iterator[Path]:
    """The modules in the folder that the source imports. For a package, all of its Python files."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # the rank that loads the file reports the error with its line
        return
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    for name in {name.partition(".")[0] for name in names}:
        yield from filter(Path.is_file, [folder / f"{name}.py", *(folder / name).rglob("*.py")])
