"""Checks that the current settings, rows and model match those of the checkpoint's run. No torch."""

import re
from collections.abc import Callable, Collection
from typing import Any

from vlm_grpo.config.episode_settings import NO_ENVIRONMENT
from vlm_grpo.config.schema import Settings, may_change_on_resume
from vlm_grpo.core.findings import Finding, InputError, excerpt
from vlm_grpo.training.checkpoints.inputs import Fingerprints, changed_names
from vlm_grpo.training.checkpoints.manifest import Checkpoint

_NEW_RUN = "For a new run from these weights, pass the checkpoint as --model_name_or_path with a new --output_dir."
_ACCEPT_CHANGE = "To continue with the change and keep the optimizer state, add --resume_with_changes."
# These settings determine which tensors a checkpoint holds, so they can never change on resume.
_STRUCTURAL = re.compile(
    r"use_peft|use_rslora|load_in_4bit|lora_.*|freeze_.*|optim|bf16|model_init_kwargs|num_iterations|supervised"
)


def preserve_single_turn(checkpoint: Checkpoint, settings: Settings) -> Settings:
    """Keep a single-turn run single-turn when it resumes.

    A checkpoint without the `env` setting comes from a release that had no episodes. Its run treated every row as
    a single turn, whatever the row's env_class.
    """
    was_single_turn = checkpoint.manifest.settings.get("env", NO_ENVIRONMENT) == NO_ENVIRONMENT
    return settings.with_values(env=NO_ENVIRONMENT) if was_single_turn and not settings.env else settings


def changed_settings(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    """The current values of the settings that differ from the checkpoint's and may not change on resume."""
    saved, current = Settings(**checkpoint.manifest.settings).model_dump(), settings.model_dump()
    return {
        name: value for name, value in current.items() if value != saved[name] and not may_change_on_resume(name)
    }


def earlier_split(checkpoint: Checkpoint, settings: Settings) -> tuple[int, ...]:
    """The keys of the checkpoint's held-out rows, which stay held out when other rows are removed or added.

    If the ratio or a seed has changed, the result is empty and the split is drawn again.
    """
    is_same = not changed_settings(checkpoint, settings).keys() & {"val_split_ratio", "seed", "data_seed"}
    return tuple(checkpoint.manifest.split_keys) if is_same else ()


def note_new_split(checkpoint: Checkpoint, keys: Collection[int], report: Callable[[Finding], None]) -> None:
    """Warn if rows were added to the held-out split. Call this only if the rows have changed."""
    if not set(keys) <= set(checkpoint.manifest.split_keys):
        message = "The held-out split was drawn again, so it may contain rows that the run has trained on."
        report(Finding("warning", "resume-changed", message, "Pass fixed held-out rows in --val_file_paths."))


def require_same_settings(checkpoint: Checkpoint, settings: Settings, report: Callable[[Finding], None]) -> None:
    if not checkpoint.manifest.resumable and not settings.val_only:
        message = "The checkpoint was saved with save_only_model, so it has no optimizer state."
        raise InputError("cannot-resume", message, _NEW_RUN, str(checkpoint.path))
    saved = Settings(**checkpoint.manifest.settings).model_dump()
    changes = {
        name: f"{name} was {excerpt(saved[name])} and is {excerpt(value)}"
        for name, value in changed_settings(checkpoint, settings).items()
    }
    if any(map(_STRUCTURAL.fullmatch, changes)):
        raise _mismatch(checkpoint, "; ".join(changes.values()), "Restore the settings.")
    if changes:
        _refuse_or_warn(checkpoint, "; ".join(changes.values()), "Restore the settings.", settings, report)
    if saved["learning_rate"] != settings.learning_rate:  # the usual fix for a run that diverged
        message = f"learning_rate was {saved['learning_rate']} and is {settings.learning_rate} from here on."
        report(
            Finding("warning", "schedule-changed", message, "To continue the run exactly, restore the old value.")
        )


def require_same_rows(
    checkpoint: Checkpoint, prompts: str, data: Fingerprints, settings: Settings, report: Callable[[Finding], None]
) -> bool:
    """Returns whether the rows are unchanged. `prompts` is the fingerprint of the rows' text and templates."""
    stored = checkpoint.manifest
    if prompts != stored.data_fingerprint:
        problem = "the training rows differ, or their templates differ"
    elif stored.data_inputs is not None and (names := changed_names(stored.data_inputs, data)):
        problem = f"{' and '.join(names)} changed"
    else:
        return True
    _refuse_or_warn(checkpoint, problem, "Restore the data (moving its folder is allowed).", settings, report)
    return False


def note_changed_code(checkpoint: Checkpoint, code: Fingerprints, report: Callable[[Finding], None]) -> None:
    """Changed code is only a warning, because users often fix a failed reward and then resume."""
    stored = checkpoint.manifest.code_inputs
    if stored is not None and (names := changed_names(stored, code)):
        report(_change_warning(checkpoint, f"the code of {' and '.join(names)} changed"))


def _refuse_or_warn(
    checkpoint: Checkpoint, problem: str, fix: str, settings: Settings, report: Callable[[Finding], None]
) -> None:
    if not settings.resume_with_changes:
        raise _mismatch(checkpoint, problem, f"{fix} {_ACCEPT_CHANGE}")
    report(_change_warning(checkpoint, problem))


def _change_warning(checkpoint: Checkpoint, problem: str) -> Finding:
    message = f"The run continues with a change after step {checkpoint.manifest.progress.step}: {problem}."
    return Finding(
        "warning", "resume-changed", message, "Rewards before and after that step may not be comparable."
    )


def require_same_start(checkpoint: Checkpoint, fingerprint: str) -> None:
    if fingerprint != checkpoint.manifest.start_fingerprint:
        problem = "model_name_or_path holds other weights than those that the run started with"
        raise _mismatch(checkpoint, problem, "Pass the model that the run started with.")


def _mismatch(checkpoint: Checkpoint, problem: str, fix: str) -> InputError:
    message = f"This run does not match the checkpoint's run: {problem}."
    return InputError("resume-mismatch", message, f"{fix} {_NEW_RUN}", str(checkpoint.path))
