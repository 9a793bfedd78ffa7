"""Environments by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vlm_grpo.findings import Finding, did_you_mean, excerpt

NO_ENVIRONMENT = "none"
MOST_DEFAULT_TURNS = 20


@dataclass(frozen=True)
class BuiltIn:
    module: str
    class_name: str
    max_turns: int = MOST_DEFAULT_TURNS
    needs_rows: bool = False  # with a question and its answer


BUILT_IN = {
    "geometry3k": BuiltIn("geometry3k", "Geometry3k", 3, needs_rows=True),
    "maze": BuiltIn("maze", "Maze", 18),
    "gymnasium": BuiltIn("gym_wrapper", "Gymnasium"),
    "visgym": BuiltIn("gym_wrapper", "VisGym"),
}


def file_and_class(source: str) -> tuple[Path, str] | None:
    path, _, name = source.rpartition(":")
    return (Path(path).expanduser(), name) if path.endswith(".py") and name.isidentifier() else None


def short_name(source: str) -> str:
    """Without the file, which may move."""
    return source.rpartition(":")[2]


def check_source(source: str, registered: Mapping[str, str]) -> Finding | None:
    known = [*BUILT_IN, *registered]
    if source in known or file_and_class(source):
        return None
    fix = f"{did_you_mean(source, known)}Use FILE.py:Class or one of {', '.join(known)}."
    return Finding("error", "env-unknown", f"Unknown environment {excerpt(source)}.", fix)
