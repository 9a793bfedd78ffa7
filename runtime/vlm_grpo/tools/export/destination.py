"""Writes the output folder atomically: the folder is either complete or absent. No torch."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from vlm_grpo.core.files import flush_to_disk
from vlm_grpo.core.findings import InputError, RunError, describe
from vlm_grpo.tools.export.stored_json import optional_object, write_object
from vlm_grpo.tools.export.usage import USAGE_FILE


def require_free(output: Path, inputs: list[Path], overwrite: bool) -> None:
    def in_use(message: str, fix: str = "Choose another --output_dir.") -> InputError:
        return InputError("output-dir-in-use", message, fix, str(output))

    for folder in (path.resolve() for path in inputs):
        # An export inside a run folder is allowed, because that is the usual place for it.
        is_inside = output.is_relative_to(folder) and not (folder / "run.json").exists()
        if is_inside or folder.is_relative_to(output):
            raise in_use(f"Writing here would change {folder}, and an export never changes its inputs.")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        if not (output / USAGE_FILE).is_file():
            raise in_use("The path exists, and is neither an empty folder nor an export.")
        if not overwrite:
            raise in_use(
                "The folder already contains an export.", "Pass --overwrite_output_dir, or choose another folder."
            )
        read_list(output)  # fails early if the file list is broken


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    new_parents = [parent for parent in output.parents if not parent.exists()]
    staging = output.with_name(f".{output.name}.partial-{uuid.uuid4().hex[:8]}")
    replaced = output.with_name(f"{output.name}.replaced-{uuid.uuid4().hex[:8]}")
    try:
        try:
            staging.mkdir(parents=True)
        except OSError as error:
            message = f"The folder cannot be written ({error.strerror})."
            raise InputError("output-dir-in-use", message, "Choose another --output_dir.", str(output)) from error
        yield staging
        write_list(staging)
        for path in (*staging.rglob("*"), staging):
            flush_to_disk(path)
        if output.exists():
            output.rename(replaced)
        staging.rename(output)
        flush_to_disk(output.parent)
    except (OSError, SafetensorError) as error:
        message = f"Cannot write the export ({describe(error)})."
        raise RunError("save-failed", message, "Free some disk space, and export again.", str(output)) from error
    finally:
        if replaced.exists() and not output.exists():
            replaced.rename(output)
        if staging.is_dir():
            shutil.rmtree(staging)
        for parent in new_parents:
            with suppress(OSError):  # the folder is not empty: it contains the export or other files
                parent.rmdir()
    if replaced.exists():
        _remove_replaced(replaced, output)


def _remove_replaced(replaced: Path, output: Path) -> None:
    try:
        move_users_files(replaced, output)
        shutil.rmtree(replaced)
    except OSError as error:
        message = f"The export is complete, but the earlier export could not be removed ({describe(error)})."
        fix = f"Move your own files from this folder to {output}, and delete the rest."
        raise RunError("save-failed", message, fix, str(replaced)) from error


# LIST_FILE lists the files that an export wrote, so that the user's own files are neither deleted nor uploaded.

LIST_FILE = ".vlm_grpo_files.json"
_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 4096
_LOADED_SUFFIXES = (".safetensors", ".json", ".jinja")


def sampled_digest(files: Sequence[Path]) -> str:
    """Hash all bytes of small files, and evenly spaced blocks of large files."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                stream.seek(offset)
                digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def write_list(folder: Path) -> None:
    write_object(folder / LIST_FILE, {entry.name: _fingerprint(entry) for entry in sorted(folder.iterdir())})


def read_list(folder: Path) -> dict[str, str]:
    return optional_object(folder / LIST_FILE)


def move_users_files(old: Path, new: Path) -> None:
    """Move everything to `new`, except the files that the old export wrote and that are unchanged."""
    listed = read_list(old)
    # Longest names first, so that a file renamed to NAME.earlier does not take the name of an existing one.
    for entry in sorted(old.iterdir(), key=lambda entry: -len(entry.name)):
        if entry.name == LIST_FILE or (entry.name in listed and listed[entry.name] == _fingerprint(entry)):
            continue
        # If a file of the earlier model kept its name, it could be loaded as part of the new model.
        is_model_file = entry.name in listed if listed else entry.suffix in _LOADED_SUFFIXES
        name = f"{entry.name}.earlier" if is_model_file else entry.name
        while os.path.lexists(new / name):
            name += ".earlier"
        entry.rename(new / name)


def _fingerprint(entry: Path) -> str:
    files = [path for path in (entry, *sorted(entry.rglob("*"))) if path.is_file()]
    return f"{sum(file.stat().st_size for file in files)} {sampled_digest(files)}"
