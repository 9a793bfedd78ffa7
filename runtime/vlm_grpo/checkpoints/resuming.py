"""Whether a checkpoint and the present settings, rows and model are the same run. No torch."""

from collections.abc import Callable

from vlm_grpo.checkpoints.manifest import Checkpoint
from vlm_grpo.config.schema import Settings, may_change_on_resume
from vlm_grpo.envs.catalog import NO_ENVIRONMENT
from vlm_grpo.findings import Finding, InputError, excerpt

_NEW_RUN = "For a new run from these weights, pass the checkpoint as --model_name_or_path with a new --output_dir."


def as_it_was_run(checkpoint: Checkpoint, settings: Settings) -> Settings:
    """A checkpoint from before there were episodes took every row for one turn, whatever its env_class."""
    was_single_turn = checkpoint.manifest.settings.get("env", NO_ENVIRONMENT) == NO_ENVIRONMENT
    return (
        settings.model_copy(update={"env": NO_ENVIRONMENT}) if was_single_turn and not settings.env else settings
    )


def require_same_settings(checkpoint: Checkpoint, settings: Settings, report: Callable[[Finding], None]) -> None:
    if not checkpoint.manifest.resumable and not settings.val_only:
        message = "The checkpoint was saved with save_only_model, so it has no optimizer state."
        raise InputError("cannot-resume", message, _NEW_RUN, str(checkpoint.path))
    then, now = Settings(**checkpoint.manifest.settings).model_dump(), settings.model_dump()
    changes = [
        f"{name} was {excerpt(then[name])} and is {excerpt(value)}"
        for name, value in now.items()
        if value != then[name] and not may_change_on_resume(name)
    ]
    if changes:
        raise _mismatch(checkpoint, "; ".join(changes), "Restore the settings.")
    if then["learning_rate"] != settings.learning_rate:  # the usual cure for a run that diverged
        message = f"learning_rate was {then['learning_rate']} and is {settings.learning_rate} from here on."
        report(Finding("warning", "schedule-changed", message, "Restore it to continue the run exactly."))


def require_same_rows(checkpoint: Checkpoint, fingerprint: str) -> None:
    if fingerprint != checkpoint.manifest.data_fingerprint:
        raise _mismatch(
            checkpoint, "the training rows differ, or their templates do", "Restore the data; its folder may move."
        )


def require_same_start(checkpoint: Checkpoint, fingerprint: str) -> None:
    if fingerprint != checkpoint.manifest.start_fingerprint:
        problem = "model_name_or_path holds other weights than the run began with"
        raise _mismatch(checkpoint, problem, "Name the model that the run began with.")


def _mismatch(checkpoint: Checkpoint, problem: str, fix: str) -> InputError:
    message = f"This would not continue the checkpoint's run: {problem}."
    return InputError("resume-mismatch", message, f"{fix} {_NEW_RUN}", str(checkpoint.path))
