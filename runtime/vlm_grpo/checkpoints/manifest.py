"""What a checkpoint says about itself, and whether it is whole. No torch."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from vlm_grpo.checkpoints.checksums import changed_files, checksums_of
from vlm_grpo.findings import InputError, describe

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


@dataclass
class Progress:
    """All that a run must remember besides tensors. Row order and random numbers follow from it."""

    total_steps: int
    step: int = 0
    rounds: int = 0  # batches of rows used up; more than the rollouts when groups are filtered
    skips_in_a_row: int = 0
    beta: float | None = None  # when it adapts
    validated_step: int | None = None
    best_step: int | None = None
    best_reward: float | None = None
    rollout_metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    settings: dict[str, Any]
    data_fingerprint: str
    start_fingerprint: str  # of the weights that the run began with
    resumable: bool
    files: dict[str, int] = field(default_factory=dict)  # sizes by relative path
    format_version: int = FORMAT_VERSION
    # The first release wrote none of these.
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256 by relative path
    data_inputs: dict[str, str] | None = None  # fingerprints, by name
    code_inputs: dict[str, str] | None = None
    split_keys: list[int] = field(default_factory=list)  # of the rows that val_split_ratio held out
    is_timed: bool = False  # written only because of save_minutes, and replaced by the next checkpoint


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"(?:checkpoint|hf-step)-(\d+)", path.name)
    return int(match[1]) if match else None


def seal(folder: Path, manifest: Manifest) -> None:
    """List the folder's files in its manifest. Those whose checksums it has already are not read."""
    files = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    checksums = manifest.checksums | checksums_of(folder, files.keys() - manifest.checksums.keys())
    manifest = replace(manifest, files=files, checksums=dict(sorted(checksums.items())))
    (folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=1), encoding="utf-8")


def open_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """`verify` reads every file, to compare its checksum."""

    def incomplete(problem: str) -> InputError:
        fix = "Name a whole checkpoint-N folder that vlm-grpo wrote. To start from other weights, use "
        return InputError(
            "checkpoint-incomplete",
            f"Not a whole checkpoint: {problem}.",
            f"{fix}--model_name_or_path.",
            str(path),
        )

    try:
        stored = json.loads((path / MANIFEST).read_bytes())
        require_known_version(stored["format_version"], path)
        manifest = Manifest(**stored | {"progress": Progress(**stored["progress"])})
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise incomplete(f"{MANIFEST} cannot be read ({describe(error, 120)})") from error
    for name, size in manifest.files.items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise incomplete(f"{name} is missing or has the wrong size")
    if verify and (changed := changed_files(path, manifest.checksums)):
        raise incomplete(f"{changed[0]} has changed since it was saved, as its checksum shows")
    return Checkpoint(path, manifest)


def require_known_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        message = f"This was written in format {version}, and this vlm-grpo reads up to {FORMAT_VERSION}."
        raise InputError("format-too-new", message, "Upgrade vlm-grpo.", str(path))
