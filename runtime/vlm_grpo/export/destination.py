"""The output folder, which appears whole or not at all. No torch."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from vlm_grpo.export.usage import USAGE_FILE
from vlm_grpo.export.written import move_users_files, read_list, write_list
from vlm_grpo.files import flush_to_disk
from vlm_grpo.findings import InputError, RunError, describe


def require_free(output: Path, inputs: list[Path], overwrite: bool) -> None:
    def in_use(message: str, fix: str = "Choose another --output_dir.") -> InputError:
        return InputError("output-dir-in-use", message, fix, str(output))

    for folder in (path.resolve() for path in inputs):
        # A run's folder is the usual place for what is made from it.
        is_inside = output.is_relative_to(folder) and not (folder / "run.json").exists()
        if is_inside or folder.is_relative_to(output):
            raise in_use(f"An export never changes what it reads, and this would change {folder}.")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        if not (output / USAGE_FILE).is_file():
            raise in_use("Something that is not an export lies there.")
        if not overwrite:
            raise in_use("The folder holds an export.", "Pass --overwrite_output_dir, or choose another folder.")
        read_list(output)  # a broken one is refused before the work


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
            with suppress(OSError):  # it holds the export, or something else by now
                parent.rmdir()
    if replaced.exists():
        _clear(replaced, output)


def _clear(replaced: Path, output: Path) -> None:
    try:
        move_users_files(replaced, output)
        shutil.rmtree(replaced)
    except OSError as error:
        message = f"The export is whole, but the earlier one could not be cleared away ({describe(error)})."
        fix = f"Move your own files from there to {output}, and delete the rest."
        raise RunError("save-failed", message, fix, str(replaced)) from error
