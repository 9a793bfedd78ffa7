"""A checkpoint's manifest, and the check that the checkpoint is complete. No torch."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from vlm_grpo.core.files import FORMAT_VERSION, require_known_version
from vlm_grpo.core.findings import InputError, describe

MANIFEST = "checkpoint.json"
SHARDED_VERSION = 2  # the format of a checkpoint that several ranks wrote together


@dataclass
class Progress:
    """The state of a run, apart from its tensors. The row order and the random numbers are derived from it."""

    total_steps: int
    step: int = 0
    rounds: int = 0  # batches of rows consumed; with group filtering, a rollout may consume several
    skips_in_a_row: int = 0
    beta: float | None = None  # set only with kl_type adaptive
    validated_step: int | None = None
    best_step: int | None = None
    best_reward: float | None = None
    rollout_metrics: dict[str, float] = field(default_factory=dict)
    skip_table: dict[str, Any] = field(default_factory=dict)  # the fields of a SkipTable, with skip_flat_prompts


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    settings: dict[str, Any]
    data_fingerprint: str
    start_fingerprint: str  # of the weights that the run began with
    resumable: bool
    files: dict[str, int] = field(default_factory=dict)  # sizes by relative path
    format_version: int = FORMAT_VERSION
    # The fields below are missing from checkpoints of the first release.
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256 by relative path
    data_inputs: dict[str, str] | None = None  # fingerprints, by name
    code_inputs: dict[str, str] | None = None
    split_keys: list[int] = field(default_factory=list)  # of the rows that val_split_ratio held out
    queued_rounds: list[dict[str, Any]] = field(default_factory=list)  # with max_staleness
    is_timed: bool = False  # written only because of save_minutes, and replaced by the next checkpoint


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest


def step_of(path: Path) -> int | None:
    match = re.fullmatch(r"(?:checkpoint|hf-step)-(\d+)", path.name)
    return int(match[1]) if match else None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest with each file's size and checksum. Checksums already in `manifest` are reused."""
    listed = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    # A file that another rank wrote may be missing from a cached listing. If it does not exist, stat raises.
    files = {name: (folder / name).stat().st_size for name in sorted(listed | manifest.checksums.keys())}
    checksums = manifest.checksums | checksums_of(folder, files.keys() - manifest.checksums.keys())
    manifest = replace(manifest, files=files, checksums=dict(sorted(checksums.items())))
    (folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=1), encoding="utf-8")


def open_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """With `verify`, read every file and compare its checksum with the manifest."""

    def incomplete(problem: str) -> InputError:
        fix = "Pass a complete checkpoint-N folder that vlm-grpo wrote. To start from other weights, use "
        return InputError(
            "checkpoint-incomplete",
            f"The checkpoint is not complete: {problem}.",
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
        raise incomplete(f"{changed[0]} has changed since it was saved (its checksum differs)")
    return Checkpoint(path, manifest)


# SHA-256 checksums of a checkpoint's files, the same as `sha256sum` prints.


def file_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def checksums_of(folder: Path, names: Collection[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(file_checksum, (folder / name for name in names)), strict=True))


def changed_files(folder: Path, checksums: Mapping[str, str]) -> list[str]:
    """The files that exist but do not match their checksums."""
    present = [name for name in checksums if (folder / name).is_file()]
    return [name for name, found in checksums_of(folder, present).items() if found != checksums[name]]
