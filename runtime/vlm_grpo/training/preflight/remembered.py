"""Keeps the results of the row checks on disk, so that a later start on unchanged files skips them. No torch."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import vlm_grpo
from vlm_grpo.config import algorithm_settings, distributed_settings, schema, vllm_settings
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.files import write_atomically
from vlm_grpo.core.findings import InputError
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.labelled.tasks import LabelledRow
from vlm_grpo.training.preflight.scan import file_state

_KEPT_FILES = 12
_PATHS_PER_THREAD = 2000
# No check of a single row reads these settings.
_UNRELATED = (
    algorithm_settings.ObjectiveSettings,
    algorithm_settings.KlSettings,
    algorithm_settings.UpdateSettings,
    distributed_settings.LaunchSettings,
    distributed_settings.EngineSettings,
    vllm_settings.VllmSettings,
    schema.BatchSettings,
    schema.OptimizerSettings,
    schema.OutputSettings,
)


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def records_digest(rows: Dataset, indices: Iterable[int], with_paths: bool = True) -> str:
    """A hash of the records as their files hold them. This is much faster than reading them as examples."""
    digest = hashlib.sha256()
    for index in indices:
        number, position = rows.rows[index].tolist()
        container = rows.sources[number].container
        try:
            record = container.record(position)
        except InputError as error:
            record = error.findings[0].message
        if isinstance(record, LabelledRow):  # the order of a set differs between processes
            whole = (replace(record, keys_read=frozenset()), sorted(record.keys_read))
            record = whole if with_paths else (record.question, record.answer)
        digest.update(ascii((container.origin(position).line, record)).encode())
    return digest.hexdigest()[:32]


def context_digest(rows: Dataset, settings: Settings) -> str:
    """A hash of what the first pass depends on, apart from the records and the images."""
    unrelated = {name for section in _UNRELATED for name in section.model_fields}
    sources = [
        (one.container.name, len(one.container), one.options.media_root, one.options.system_message)
        for one in rows.sources
    ]
    template = Path(settings.format_prompt or "").expanduser()
    text = template.read_bytes() if template.is_file() else None
    return digest_of(settings.model_dump(exclude=unrelated), sources, text, os.getcwd(), _code_digest())


@cache
def _code_digest() -> str:
    digest = hashlib.sha256(repr([version(name) for name in ("transformers", "pillow", "math-verify")]).encode())
    for path in sorted(Path(vlm_grpo.__file__).parent.rglob("*")):
        digest.update(path.read_bytes() if path.suffix in (".py", ".jinja") else b"")
    return digest.hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vlm-grpo/row-checks").expanduser()


def recall(key: str) -> dict[str, Any] | None:
    """The result that was stored under this key, unless one of its images or videos has changed since."""
    path = cache_folder() / f"{key}.json"
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        path.touch()
    except (OSError, ValueError):  # the rows are then checked again
        return None
    states = [(name, entry[0]) for name, entry in stored["files"].items()]
    parts = [states[start : start + _PATHS_PER_THREAD] for start in range(0, len(states), _PATHS_PER_THREAD)]
    with ThreadPoolExecutor() as pool:  # on a network file system, each call waits for the server
        is_same = pool.map(lambda part: all(file_state(name) == state for name, state in part), parts)
        return stored if all(is_same) else None


def remember(key: str, result: dict[str, Any]) -> None:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / f"{key}.json", json.dumps(result))
    with suppress(FileNotFoundError):  # another run is removing the same files
        for path in sorted(folder.glob("*.json"), key=lambda path: -path.stat().st_mtime)[_KEPT_FILES:]:
            path.unlink()
