"""The run folder: locking it, choosing the checkpoint to resume from, and pruning it. No torch."""

import itertools
import json
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlm_grpo import __version__
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.files import (
    FORMAT_VERSION,
    copy_folder_permissions,
    flush_to_disk,
    require_known_version,
    write_atomically,
)
from vlm_grpo.core.findings import Finding, InputError, RunError, describe
from vlm_grpo.resolver.resolve import saved_settings_yaml
from vlm_grpo.training.checkpoints.manifest import MANIFEST, Checkpoint, open_checkpoint, step_of
from vlm_grpo.training.checkpoints.removal import move_to_kept, remove_our_files

_LOGS = ("metrics.jsonl", "validation.jsonl")
_OURS = (
    *_LOGS,
    "config.yaml",
    "findings.jsonl",
    "report.html",
    "rollouts",
    "validation/step-*.jsonl",
    "superseded",
    "val_only-*.jsonl",
    "checkpoint-[0-9]*",
    "hf-step-[0-9]*",
)
_A_MODEL = ("config.json", "adapter_config.json", "*.safetensors", "model.safetensors.index.json", "adapter")
_PARTIAL = ".partial"
_ROOM_FOR_A_SAVE = 1.05  # free space needed, as a multiple of the size of the previous checkpoint


def rollout_name(step: int) -> str:
    return f"step-{step:06d}.jsonl"


def saved_rollout_files(settings: Settings) -> list[Path]:
    return sorted(Path(str(settings.debug_rollout_dir)).expanduser().glob("step-[0-9]*.jsonl"))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics, self.validation = (path / name for name in _LOGS)
        self.findings = path / "findings.jsonl"

    def rollout_file(self, step: int, held_out: bool = False) -> Path:
        return self.path / ("validation" if held_out else "rollouts") / rollout_name(step)

    def checkpoints(self, kind: str = "checkpoint") -> list[Path]:
        """Oldest first, including incomplete ones."""
        found = [path for path in self.path.glob(f"{kind}-*") if step_of(path) is not None]
        return sorted(found, key=lambda path: step_of(path) or 0)

    def status(self) -> dict[str, Any]:
        """The contents of run.json; empty when no run was started here."""
        path = self.path / "run.json"
        if not path.exists():
            return {}
        try:
            status = json.loads(path.read_bytes())
            require_known_version(status["format_version"], path)
        except (OSError, ValueError, TypeError, KeyError) as error:
            message = f"This run.json is damaged or was not written by vlm-grpo ({describe(error, 120)})."
            raise InputError("output-dir-in-use", message, "Choose another --output_dir.", str(path)) from error
        return status

    @contextmanager
    def locked(self) -> Iterator[None]:
        created = [folder for folder in (self.path.resolve(), *self.path.resolve().parents) if not folder.exists()]
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise self._in_use("Another run is writing to this folder.", "Wait for that run to end, or") from error
        except OSError as error:
            raise self._in_use(
                f"The folder cannot be written ({error.strerror}).", "Make it writable, or"
            ) from error
        try:
            yield
        finally:
            if not (self.path / "run.json").exists():  # the run never started, so leave nothing behind
                (self.path / ".lock").unlink(missing_ok=True)
            lock.release()
            for folder in itertools.takewhile(lambda folder: not any(folder.iterdir()), created):
                folder.rmdir()

    def starting_point(self, settings: Settings, report: Callable[[Finding], None]) -> Checkpoint | None:
        """The checkpoint to continue from, or None to start a new run. Changes no files."""
        status, resume = self.status(), settings.resume_from_checkpoint
        self._protect_saved_rollouts(settings)
        if settings.overwrite_output_dir:
            self._protect_inputs(settings)
        if not status and (
            clashes := [path for path in self._entries(*_OURS, *_A_MODEL) if not _is_checkpoint(path)]
        ):
            raise self._in_use(f"The folder holds {clashes[0].name}, which vlm-grpo did not write.", "Move it, or")
        if settings.overwrite_output_dir:
            return None
        if isinstance(resume, str):
            checkpoint = open_checkpoint(Path(resume).expanduser())
            if status and checkpoint.path.resolve().parent != self.path.resolve():
                raise self._in_use(
                    "The folder already holds a run, and the checkpoint is outside that folder.",
                    "Move the checkpoint into the folder, or",
                )
            return checkpoint
        if status.get("finished") and not ((resume or settings.val_only) and self.checkpoints()):
            advice = "Pass --resume_from_checkpoint true to continue it or --overwrite_output_dir to delete it, or"
            raise self._in_use("The folder holds a finished run.", advice)
        if resume is False and self.checkpoints():
            advice = "Pass --resume_from_checkpoint true to resume or --overwrite_output_dir to delete them, or"
            raise self._in_use("The folder holds checkpoints of an unfinished run.", advice)
        newest = step_of(self.checkpoints()[-1]) if self.checkpoints() else None
        if status.get("finished") and newest != status["step"]:
            message = f"The run finished at step {status['step']}, but its last checkpoint is from step {newest}."
            raise self._in_use(
                message,
                "To go back to that checkpoint, pass it in --resume_from_checkpoint. "
                "To train the final model further, pass the folder as --model_name_or_path and",
            )
        return self._newest_complete_checkpoint(report)

    def val_only_file(self) -> Path:
        """A new file name on each call, so that earlier validation results are never overwritten."""
        return self.path / f"val_only-{len(self._entries('val_only-*.jsonl')) + 1}.jsonl"

    def begin(self, settings: Settings, step: int, validated: bool = True) -> None:
        """Prepare the folder for a run that continues after `step`. Output of later steps moves to superseded/."""
        status = self.status()
        model = [self.path / name for name in status.get("model_files", []) if (self.path / name).exists()]
        for path in self._entries(f"{_PARTIAL}-old-*"):
            self._remove_ours(path)
        for path in self._entries("rollouts/.step-[0-9]*", "rollouts/..step-[0-9]*"):  # a killed job's parts
            path.unlink()
        for path in self._entries(_PARTIAL, f"{_PARTIAL}-new-*"):
            shutil.rmtree(path)
        if settings.overwrite_output_dir:
            self._delete_run(settings, model)
        else:
            self._set_aside(step, validated, model)
        (self.path / "rollouts").mkdir(exist_ok=True)
        self._write_status(finished=False)
        write_atomically(self.path / "config.yaml", saved_settings_yaml(settings))

    @contextmanager
    def new_folder(self, name: str) -> Iterator[Path]:
        """Yield a temporary folder to fill. It is renamed to `name` once it is complete and flushed to disk."""
        with self._staging(name) as folder:
            yield folder
            for path in (*folder.rglob("*"), folder):
                _set_mode_and_flush(path)
            folder.rename(self.path / name)
            flush_to_disk(self.path)

    def prune(self, kind: str, keep: int | None, best_step: int | None = None) -> None:
        """Remove the oldest folders beyond `keep`. The newest and the best count towards `keep` and always stay.

        A timed checkpoint (see save_minutes) does not count, and is removed as soon as a later checkpoint exists.
        """
        found = [path for path in self.checkpoints(kind) if kind != "checkpoint" or _is_checkpoint(path)]
        timed = [path for path in found if _is_timed(path)]
        counted = [path for path in found if path not in timed]
        others = [path for path in counted[:-1] if step_of(path) != best_step]
        surplus = others[: max(0, len(counted) - keep)] if keep else []
        for path in [*surplus, *(path for path in timed if path != found[-1])]:
            self._discard(path)

    def make_room(self, report: Callable[[Finding], None]) -> bool:
        """If the disk has no room for the next checkpoint, remove a timed one. Returns whether one was removed."""
        for path in filter(_is_timed, self.checkpoints()):
            size = sum(open_checkpoint(path, verify=False).manifest.files.values())
            if shutil.disk_usage(self.path).free < _ROOM_FOR_A_SAVE * size:
                message = (
                    f"The disk has no room for another save, so {path.name}, which save_minutes wrote, is removed "
                    "first. If the job is killed during the save, the steps in that checkpoint are lost."
                )
                report(Finding("warning", "disk-nearly-full", message, "Free some disk space.", str(self.path)))
                self._discard(path)
                return True
        return False

    def _discard(self, path: Path) -> None:
        # Rename first, so that a killed job cannot leave a partly deleted checkpoint under a valid name.
        self._remove_ours(path.rename(self.path / f"{_PARTIAL}-old-{path.name}"))

    @contextmanager
    def final_model(self, step: int, best_step: int | None, start_fingerprint: str) -> Iterator[Path]:
        with self._staging("the trained model") as folder:
            yield folder
            for path in folder.rglob("*"):
                _set_mode_and_flush(path)
            # Move config.json last, because a folder without it cannot be mistaken for a complete model.
            names = sorted((path.name for path in folder.iterdir()), key=lambda name: name == "config.json")
            self._write_status(finished=False, model_files=names)
            for name in names:
                (folder / name).replace(self.path / name)
            self._write_status(
                finished=True,
                step=step,
                best_step=best_step,
                model_files=names,
                start_fingerprint=start_fingerprint,
            )

    @contextmanager
    def _staging(self, what: str) -> Iterator[Path]:
        # Each save has a new name, because another node may have cached where the last name led.
        staging = self.path / f"{_PARTIAL}-new-{secrets.token_hex(4)}"
        try:
            with self.reporting_write_errors(what):
                staging.mkdir()
                yield staging
        finally:  # another rank may still be writing. Whatever is left is removed when the run starts again
            shutil.rmtree(staging, ignore_errors=True)

    @contextmanager
    def reporting_write_errors(self, what: str) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except (OSError, SafetensorError) as error:
            message = f"Cannot write {what} ({describe(error)}). Earlier checkpoints are untouched."
            fix = "Free some disk space, then resume. With --save_minutes 0, the run keeps one checkpoint fewer."
            raise RunError("save-failed", message, fix, str(self.path)) from error

    def _delete_run(self, settings: Settings, model: list[Path]) -> None:
        numbered = self.checkpoints() + self.checkpoints("hf-step")
        logs = self._entries(*_LOGS, "config.yaml", "findings.jsonl", "report.html", "val_only-[0-9]*.jsonl")
        for path in [*model, *logs]:
            if path.is_dir():
                self._remove_ours(path)
            else:
                path.unlink()
        for path in numbered:
            if path.name.startswith("checkpoint") and not _is_checkpoint(path):  # written by another trainer
                move_to_kept(path, self.path, path.name)
            else:
                self._remove_ours(path)
        for path in filter(Path.is_dir, self._entries("rollouts", "validation", "superseded")):
            remove_our_files(path)
        if settings.debug_rollout and settings.debug_rollout_dir:
            for path in saved_rollout_files(settings):
                path.unlink()

    def _remove_ours(self, folder: Path) -> None:
        if not remove_our_files(folder):
            move_to_kept(folder, self.path, folder.name.removeprefix(f"{_PARTIAL}-old-"))

    def _newest_complete_checkpoint(self, report: Callable[[Finding], None]) -> Checkpoint | None:
        problems: list[InputError] = []
        for path in reversed(self.checkpoints()):
            try:
                checkpoint = open_checkpoint(path)
            except InputError as error:
                problems.append(error)
                continue
            for finding in (problem.findings[0] for problem in problems):
                fix = f"None needed: the run continues from {path.name}."
                report(Finding("warning", finding.code, finding.message, fix, finding.file))
            return checkpoint
        if problems:
            raise problems[0]
        return None

    def _set_aside(self, step: int, validated: bool, model: list[Path]) -> None:
        later = [path for path in self.checkpoints() + self.checkpoints("hf-step") if (step_of(path) or 0) > step]
        replies = self._entries("rollouts/step-*.jsonl", "rollouts/step-*.safetensors", "validation/step-*.jsonl")
        later += [one for one in replies if not step or one.name.partition(".")[0] > self.rollout_file(step).stem]
        last_kept = {self.metrics: step, self.validation: step if validated or not step else step - 0.5}
        logs = {path: _split_log(path, last) for path, last in last_kept.items() if path.exists()}
        logs = {path: parts for path, parts in logs.items() if parts[1]}
        if not (later or model or logs):
            return
        aside = self.path / "superseded" / str(len(self._entries("superseded/*")) + 1)
        aside.mkdir(parents=True, exist_ok=True)
        for path in [*model[::-1], *later]:
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        for path, (kept, dropped) in logs.items():
            write_atomically(aside / path.name, dropped)
            write_atomically(path, kept)

    def _protect_inputs(self, settings: Settings) -> None:
        model = Path(settings.model_name_or_path or "").expanduser().resolve()
        to_delete = [path.resolve() for path in self._entries(*_OURS, *_A_MODEL)]
        if model == self.path.resolve() or any(model.is_relative_to(path) for path in to_delete):
            raise self._in_use(
                "Overwriting this folder would delete the model to be trained.", "Copy the model elsewhere, or"
            )

    def _protect_saved_rollouts(self, settings: Settings) -> None:
        saved = Path(settings.debug_rollout_dir or self.path / "rollouts").expanduser().resolve()
        if settings.debug_train and saved.is_relative_to(self.path.resolve()):
            raise self._in_use(
                "The saved rollouts to train on are inside the run's output folder.", "Move them elsewhere, or"
            )
        is_elsewhere = saved != (self.path / "rollouts").resolve() and not settings.overwrite_output_dir
        if settings.debug_rollout and is_elsewhere and any(saved.glob("step-*.jsonl")):
            fix = "Choose another --debug_rollout_dir, or pass --overwrite_output_dir."
            raise InputError("output-dir-in-use", "The folder holds saved rollouts already.", fix, str(saved))

    def _entries(self, *patterns: str) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.path.glob(pattern)})

    def _write_status(self, **fields: Any) -> None:
        status = {"format_version": FORMAT_VERSION, "vlm_grpo_version": __version__, **fields}
        write_atomically(self.path / "run.json", json.dumps(status, indent=1) + "\n")

    def _in_use(self, message: str, advice: str) -> InputError:
        return InputError("output-dir-in-use", message, f"{advice} choose another --output_dir.", str(self.path))


def _split_log(path: Path, step: float) -> tuple[str, str]:
    """Split a log into the lines up to `step` and the rest. A partly written line belongs to the rest."""
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
    kept = 0
    for line in lines if step else ():
        try:
            if not line.endswith("\n") or json.loads(line)["step"] > step:
                break
        except (ValueError, KeyError, TypeError):
            break
        kept += 1
    return "".join(lines[:kept]), "".join(lines[kept:])


def _is_checkpoint(path: Path) -> bool:
    """Whether vlm-grpo wrote this folder."""
    return (path / MANIFEST).exists()


def _is_timed(path: Path) -> bool:
    try:
        return _is_checkpoint(path) and open_checkpoint(path, verify=False).manifest.is_timed
    except InputError:  # a damaged checkpoint is reported on resume
        return False


def _set_mode_and_flush(path: Path) -> None:
    if path.is_file():
        copy_folder_permissions(path)
    flush_to_disk(path)
