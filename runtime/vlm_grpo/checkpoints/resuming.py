"""Whether a checkpoint and the present settings, rows and model are the same run. No torch."""

import re
from collections.abc import Callable, Collection
from typing import Any

from vlm_grpo.checkpoints.inputs import Fingerprints, changed_names
from vlm_grpo.checkpoints.manifest import Checkpoint
from vlm_grpo.config.schema import Settings, may_change_on_resume
from vlm_grpo.envs.catalog import NO_ENVIRONMENT
from vlm_grpo.findings import Finding, InputError, excerpt

_NEW_RUN = "For a new run from these weights, pass the checkpoint as --model_name_or_path with a new --output_dir."
_GO_ON = "To go on with the change and keep the optimizer's state, add --resume_with_changes."
# These decide which tensors a checkpoint holds, so its state fits no other value of them.
_STRUCTURAL = re.compile(r"use_peft|use_rslora|lora_.*|freeze_.*|optim|bf16|model_init_kwargs|num_iterations")


def as_it_was_run(checkpoint: Checkpoint, settings: Settings) -> Settings:
    """A checkpoint from before there were episodes took every row for one turn, whatever its env_class."""
    was_single_turn = checkpoint.manifest.settings.get("env", NO_ENVIRONMENT) == NO_ENVIRONMENT
    return (
        settings.model_copy(update={"env": NO_ENVIRONMENT}) if was_single_turn and not settings.env else settings
    )


def changed_settings(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    """The present values of those that make it another run."""
    then, now = Settings(**checkpoint.manifest.settings).model_dump(), settings.model_dump()
    return {name: value for name, value in now.items() if value != then[name] and not may_change_on_resume(name)}


def earlier_split(checkpoint: Checkpoint, settings: Settings) -> tuple[int, ...]:
    """The rows that stay held out when others are lost or added. Another ratio or seed draws them anew."""
    is_same = not changed_settings(checkpoint, settings).keys() & {"val_split_ratio", "seed", "data_seed"}
    return tuple(checkpoint.manifest.split_keys) if is_same else ()


def note_new_split(checkpoint: Checkpoint, keys: Collection[int], report: Callable[[Finding], None]) -> None:
    """Call it when the rows have changed."""
    if not set(keys) <= set(checkpoint.manifest.split_keys):
        message = "The held-out share was drawn again, so it may hold rows that the run has trained on."
        report(Finding("warning", "resume-changed", message, "Give held-out rows in --val_file_paths."))


def require_same_settings(checkpoint: Checkpoint, settings: Settings, report: Callable[[Finding], None]) -> None:
    if not checkpoint.manifest.resumable and not settings.val_only:
        message = "The checkpoint was saved with save_only_model, so it has no optimizer state."
        raise InputError("cannot-resume", message, _NEW_RUN, str(checkpoint.path))
    then = Settings(**checkpoint.manifest.settings).model_dump()
    changes = {
        name: f"{name} was {excerpt(then[name])} and is {excerpt(value)}"
        for name, value in changed_settings(checkpoint, settings).items()
    }
    if any(map(_STRUCTURAL.fullmatch, changes)):
        raise _mismatch(checkpoint, "; ".join(changes.values()), "Restore the settings.")
    if changes:
        _refuse_or_warn(checkpoint, "; ".join(changes.values()), "Restore the settings.", settings, report)
    if then["learning_rate"] != settings.learning_rate:  # the usual cure for a run that diverged
        message = f"learning_rate was {then['learning_rate']} and is {settings.learning_rate} from here on."
        report(Finding("warning", "schedule-changed", message, "Restore it to continue the run exactly."))


def require_same_rows(
    checkpoint: Checkpoint, prompts: str, data: Fingerprints, settings: Settings, report: Callable[[Finding], None]
) -> bool:
    """Returns whether they are the same. `prompts` is the fingerprint of the rows' text and templates."""
    stored = checkpoint.manifest
    if prompts != stored.data_fingerprint:
        problem = "the training rows differ, or their templates do"
    elif stored.data_inputs is not None and (names := changed_names(stored.data_inputs, data)):
        problem = f"{' and '.join(names)} changed"
    else:
        return True
    _refuse_or_warn(checkpoint, problem, "Restore the data; its folder may move.", settings, report)
    return False


def note_changed_code(checkpoint: Checkpoint, code: Fingerprints, report: Callable[[Finding], None]) -> None:
    """Only a warning: correcting a reward that failed is the usual way to go on."""
    stored = checkpoint.manifest.code_inputs
    if stored is not None and (names := changed_names(stored, code)):
        report(_goes_on(checkpoint, f"the code of {' and '.join(names)} changed"))


def _refuse_or_warn(
    checkpoint: Checkpoint, problem: str, fix: str, settings: Settings, report: Callable[[Finding], None]
) -> None:
    if not settings.resume_with_changes:
        raise _mismatch(checkpoint, problem, f"{fix} {_GO_ON}")
    report(_goes_on(checkpoint, problem))


def _goes_on(checkpoint: Checkpoint, problem: str) -> Finding:
    message = f"After step {checkpoint.manifest.progress.step} this is not the same run: {problem}."
    return Finding("warning", "resume-changed", message, "Compare rewards before and after that step with care.")


def require_same_start(checkpoint: Checkpoint, fingerprint: str) -> None:
    if fingerprint != checkpoint.manifest.start_fingerprint:
        problem = "model_name_or_path holds other weights than the run began with"
        raise _mismatch(checkpoint, problem, "Name the model that the run began with.")


def _mismatch(checkpoint: Checkpoint, problem: str, fix: str) -> InputError:
    message = f"This would not continue the checkpoint's run: {problem}."
    return InputError("resume-mismatch", message, f"{fix} {_NEW_RUN}", str(checkpoint.path))
