"""Installs or updates the skill's files in a folder, without losing the user's changes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vlm_grpo import __version__
from vlm_grpo.core.files import write_atomically
from vlm_grpo.core.findings import InputError

# Stores the digest of each file as installed, so that a user's edit can be distinguished from an older version.
RECORD = ".installed.json"


@dataclass(frozen=True)
class Plan:
    written: list[str]
    removed: list[str]  # files that only an earlier version had
    edited: list[str]  # files in `written` or `removed` that the user changed


def plan_install(files: Mapping[str, bytes], folder: Path) -> Plan:
    recorded = _recorded(folder)
    found = {name: _digest_at(folder, name) for name in sorted({*files, *recorded})}
    written = [name for name in files if found[name] != _digest(files[name])]
    removed = [name for name in recorded if name not in files and found[name]]
    return Plan(
        written, removed, [name for name in written + removed if found[name] not in (None, recorded.get(name))]
    )


def carry_out(plan: Plan, files: Mapping[str, bytes], folder: Path) -> None:
    """Safe to run again after an interruption, because each file is replaced atomically."""
    for name in plan.written:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes(files[name])
        partial.replace(path)
    for name in plan.removed:
        (folder / name).unlink()
        with contextlib.suppress(OSError):  # the folder still holds other files
            os.removedirs((folder / name).parent)
    for script in (folder / name for name in files if name.startswith("scripts/")):
        mode = script.stat().st_mode
        script.chmod(mode | (mode & 0o444) >> 2)  # add execute permission wherever there is read permission
    record = {"version": __version__, "files": {name: _digest(content) for name, content in files.items()}}
    write_atomically(folder / RECORD, json.dumps(record, indent=1) + "\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_at(folder: Path, name: str) -> str | None:
    path = folder / name
    try:
        return _digest(path.read_bytes())
    except FileNotFoundError:
        return None
    except (IsADirectoryError, NotADirectoryError) as error:
        message = f"Cannot put the skill's {name} here: {error.strerror}."
        raise InputError(
            "skill-blocked",
            message,
            "Move the file or folder that is in the way, or install into another folder.",
            str(path),
        ) from error


def _recorded(folder: Path) -> dict[str, str]:
    """Without a usable record, every file that differs counts as edited."""
    try:
        digests = dict(json.loads((folder / RECORD).read_bytes())["files"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}
    inside = folder.resolve()
    return {name: digest for name, digest in digests.items() if (folder / name).resolve().is_relative_to(inside)}
