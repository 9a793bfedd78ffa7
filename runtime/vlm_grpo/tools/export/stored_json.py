"""The small JSON files of a model folder. No torch."""

import json
from pathlib import Path
from typing import Any

from vlm_grpo.core.files import require_known_version, text_encoding, unreadable
from vlm_grpo.core.findings import InputError, describe

_MAX_BYTES = 64 * 2**20  # the weight index of a large MoE has over 10 MB


def read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            raw = stream.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MiB")
        stored = json.loads(raw.decode(text_encoding(raw)))
        if not isinstance(stored, dict):
            raise ValueError("it is not a JSON object")
    except OSError as error:
        raise unreadable(path, "file", error) from error
    except (ValueError, RecursionError) as error:
        raise broken_file(path, describe(error, 200)) from error
    return stored


def optional_object(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}


def run_status(folder: Path) -> dict[str, Any]:
    """A run's run.json, for commands that only read the folder. Empty when there is none."""
    if not (path := folder / "run.json").exists():
        return {}
    status = read_object(path)
    if not isinstance(version := status.get("format_version"), int):
        raise broken_file(path, "it has no format_version")
    require_known_version(version, path)
    return status


def write_object(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def broken_file(path: Path, problem: str) -> InputError:
    return InputError("file-broken", f"{path.name} cannot be used ({problem}).", "Copy it again.", str(path))
