"""Finds which weight files a folder should contain, and checks each file by its header alone. No torch."""

import json
import math
import os
import pickletools
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.tools.export.stored_json import broken_file, read_object

_MAX_HEADER_BYTES = 100 * 2**20  # safetensors' own limit
_MAX_RANKS = 65536
MODEL_NAMES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class FileSet:
    """Files that belong together. If there is one file per rank, the files are in rank order."""

    paths: list[Path] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return bool(self.paths) and not self.problems


@dataclass(frozen=True)
class ZeroFiles:
    model_states: FileSet  # one file up to stage 2, one file per rank in stage 3
    optim_states: FileSet  # these files contain the fp32 weights
    is_stage_3: bool
    world_size: int | None

    @property
    def problems(self) -> list[Finding]:
        return self.model_states.problems + self.optim_states.problems


def missing(path: Path) -> Finding:
    fix = "Copy the file here: each node of a run may have written its own files. Or use an earlier checkpoint."
    return Finding("error", "shard-missing", f"{path.name} is missing.", fix, str(path))


def damaged(path: Path, problem: str) -> Finding:
    fix = "Copy or download the file again, or use an earlier checkpoint."
    return Finding("error", "shard-damaged", f"{path.name} is damaged: {problem}.", fix, str(path))


def foreign(path: Path, problem: str) -> Finding:
    message = f"{path.name} does not belong with the other files: {problem}."
    return Finding("error", "shard-foreign", message, "Keep only the files of one save in the folder.", str(path))


def refusal(finding: Finding) -> InputError:
    return InputError(finding.code, finding.message, finding.fix, finding.file)


def checked(paths: list[Path], foreign_files: tuple[Finding, ...] = ()) -> FileSet:
    return FileSet(paths, [*filter(None, map(_problem, paths)), *foreign_files])


def named_files(folder: Path, names: tuple[str, ...]) -> FileSet:
    """The files of a Hugging Face model or adapter: one file, or the parts that an index lists."""
    for name in names:
        if (folder / name).exists():
            return checked([folder / name])
        if (index := folder / f"{name}.index.json").exists():
            parts = read_object(index).get("weight_map")
            if not isinstance(parts, dict) or not parts or not all(map(_is_file_name, parts.values())):
                raise broken_file(index, "its weight_map does not list files of this folder")
            listed: dict[Path, set[str]] = {}
            for weight, part in parts.items():
                listed.setdefault(folder / part, set()).add(weight)
            paths = sorted(listed)
            return FileSet(paths, list(filter(None, (_problem(path, listed[path]) for path in paths))))
    has_parts = any(folder.glob("model-*-of-*.safetensors"))
    return FileSet([], [missing(folder / (f"{names[0]}.index.json" if has_parts else names[0]))])


def rank_files(folder: Path, prefix: str) -> FileSet:
    """EasyR1's PREFIX_world_size_N_rank_R.pt."""
    pattern = re.compile(rf"{prefix}_world_size_(\d{{1,4}})_rank_\d+\.pt")
    sizes = {path: int(match[1]) for path in sorted(folder.iterdir()) if (match := pattern.fullmatch(path.name))}
    if not any(sizes.values()):
        return FileSet([], [missing(folder / f"{prefix}_world_size_N_rank_0.pt")])
    found = [size for size in sizes.values() if size]
    size = max(found, key=lambda size: found.count(size) / size)
    paths = [folder / f"{prefix}_world_size_{size}_rank_{rank}.pt" for rank in range(size)]
    return checked(
        paths, tuple(foreign(path, f"they were saved by {size} ranks") for path in sizes if path not in paths)
    )


def zero_files(folder: Path) -> ZeroFiles:
    """The files of a DeepSpeed tag folder, such as global_step100."""
    models, optims = sorted(folder.glob("*_model_states.pt")), sorted(folder.glob("*_optim_states.pt"))
    is_stage_3 = any(path.name.startswith("zero_pp_rank_") for path in models)
    # The file names do not include the world size. Without it, a missing last rank would not be noticed.
    stated = next(filter(None, map(_world_size, models)), None)
    ranks = range(stated or max(len(models), len(optims), 1))
    prefix = "bf16_" if any(path.name.startswith("bf16_") for path in optims) else ""
    stems = [f"zero_pp_rank_{rank}_mp_rank_00" for rank in ranks]
    own_models = [folder / f"{stem}_model_states.pt" for stem in (stems if is_stage_3 else ["mp_rank_00"])]
    own_optims = [folder / f"{prefix}{stem}_optim_states.pt" for stem in stems]
    reason = f"they were saved by {len(ranks)} data-parallel ranks"
    foreign_files = tuple(foreign(path, reason) for path in models + optims if path not in own_models + own_optims)
    # Up to stage 2 the model's file has every weight, so the optimizer's files may have been deleted.
    optim_states = checked(own_optims) if optims or is_stage_3 else FileSet()
    return ZeroFiles(checked(own_models, foreign_files), optim_states, is_stage_3, stated)


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name and name not in ("", "..")


def _problem(path: Path, listed: set[str] | None = None) -> Finding | None:
    if not path.is_file():
        return missing(path)
    try:
        with path.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                return damaged(path, "it is only a Git LFS pointer")
        if path.suffix == ".safetensors":
            return _safetensors_problem(path, listed)
        return (
            None if zipfile.is_zipfile(path) else damaged(path, "it is cut short, or torch.save did not write it")
        )
    except OSError as error:
        return damaged(path, f"it cannot be read ({error.strerror})")


def _safetensors_problem(path: Path, listed: set[str] | None) -> Finding | None:
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            header = json.loads(stream.read(length if length <= _MAX_HEADER_BYTES else 0))
            header.pop("__metadata__", None)
            tensors = list(header.values())
            expected = 8 + length + max((entry["data_offsets"][1] for entry in tensors), default=0)
            has_empty_tensors = not tensors or any(not math.prod(entry["shape"]) for entry in tensors)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return damaged(path, "it has no safetensors header")
        size = os.fstat(stream.fileno()).st_size
    if size != expected:
        return damaged(path, f"it has {size:,} bytes instead of {expected:,}")
    if listed and (absent := listed - header.keys()):
        return foreign(path, f"the index lists {min(absent)} in this file, but the file does not contain it")
    return (
        damaged(path, "its tensors are empty, as after a ZeRO-3 save that gathered nothing")
        if has_empty_tensors
        else None
    )


def _world_size(path: Path) -> int | None:
    """Read the world size from the pickle's opcodes, without running them. Returns None for a damaged file."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as stream:
                values = (value for code, value, _ in pickletools.genops(stream) if "PUT" not in code.name)
                size = next(values) if "dp_world_size" in values else None
    except (OSError, zipfile.BadZipFile, StopIteration, ValueError):
        return None
    return size if isinstance(size, int) and 0 < size <= _MAX_RANKS else None
