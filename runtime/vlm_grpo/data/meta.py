"""XTuner's meta JSON file, which lists named data sets with their files, media folder and sample ratio."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt
from vlm_grpo.data.containers import Container

_ROW_KEYS = ("conversations", "prompt", "problem", "messages", "query")


class _Entry(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    annotation: str | list[str] = Field(min_length=1)
    media_root: str | None = None
    sample_ratio: float | None = Field(None, ge=0, le=1000)
    system_message: str | None = None


@dataclass(frozen=True)
class MetaEntry:
    annotation: Path
    media_root: Path | None
    sample_ratio: float
    system_message: str | None


def is_meta(container: Container) -> bool:
    if len(container) != 1 or not Path(container.name).is_file():
        return False
    try:
        record = container.record(0)
    except InputError:
        return False  # the scan reports it as a bad row
    if not isinstance(record, dict) or any(isinstance(record.get(key), (str, list)) for key in _ROW_KEYS):
        return False
    return any(isinstance(value, dict) and "annotation" in value for value in record.values())


def read_meta(path: Path, findings: list[Finding]) -> list[MetaEntry]:
    text = read_text(path, "meta file")

    def error(name: str, problem: str, fix: str) -> InputError:
        position = text.find(json.dumps(name, ensure_ascii=False))
        return InputError("bad-meta", problem, fix, str(path), text.count("\n", 0, max(0, position)) + 1)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, value in pairs:
            if name in result:
                raise error(
                    name,
                    f"{excerpt(name)} appears twice, so one entry would be lost.",
                    "Rename or remove one of the two entries.",
                )
            result[name] = value
        return result

    try:
        datasets = json.loads(text, object_pairs_hook=unique)
    except ValueError as cause:
        raise error("", f"This is not valid JSON: {cause}.", "Write one object and nothing after it.") from cause
    if not isinstance(datasets, dict):
        raise error("", "A meta file must be one object, not a list.", 'Write {"name": {"annotation": FILE}}.')
    entries = []
    for name, fields in datasets.items():
        try:
            entry = _Entry.model_validate(fields)
        except ValidationError as cause:
            problem = cause.errors()[0]
            where = f"{name}.{problem['loc'][0]}" if problem["loc"] else name
            fix = "Each data set takes annotation, media_root, sample_ratio and system_message."
            raise error(name, f"{where}: {problem['msg']}.", fix) from cause
        for key in entry.model_extra or ():
            fix = f"{did_you_mean(key, _Entry.model_fields)}Remove it."
            findings.append(
                Finding("warning", "setting-no-effect", f"{name}.{key} has no effect.", fix, str(path))
            )
        root = resolve_listed_path(entry.media_root, path) if entry.media_root else None
        ratio = 1.0 if entry.sample_ratio is None else entry.sample_ratio
        for file in [entry.annotation] if isinstance(entry.annotation, str) else entry.annotation:
            entries.append(MetaEntry(resolve_listed_path(file, path), root, ratio, entry.system_message))
    return entries


def resolve_listed_path(name: str, meta: Path) -> Path:
    """Resolve a path against the working directory, as XTuner and VLM-R1 do.

    If the path exists only relative to the folder of `meta`, the file that lists it, that location is used.
    """
    path = Path(name.replace("\\", "/")).expanduser()
    return path if path.exists() or not (meta.parent / path).exists() else meta.parent / path
