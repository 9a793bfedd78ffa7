"""From settings to a finished run. Whatever can fail cheaply is tried before torch is imported."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vlm_grpo.checkpoints.manifest import Checkpoint
from vlm_grpo.checkpoints.resuming import require_same_settings
from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.resolve import Resolved, is_under_torchrun
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import open_held_out_rows, open_training_rows
from vlm_grpo.findings import Finding, InputError, raise_errors
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.models.names import require_model_folder
from vlm_grpo.preflight.labels import LabelCheck
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.tracking.console import Console


@dataclass(frozen=True)
class RunInputs:
    settings: Settings
    folder: RunFolder
    checkpoint: Checkpoint | None
    rows: RunRows
    scorer: Scorer
    stop: StopRequest


@dataclass(frozen=True)
class RunResult:
    output_dir: str
    step: int
    # The rows of validation.jsonl that this call wrote.
    validation: list[dict[str, float]] = field(default_factory=list)


def run_training(resolved: Resolved, console: Console) -> RunResult:
    with checked_inputs(resolved, console) as inputs, ExitStack() as resources:
        from vlm_grpo.assembly import assemble_trainer

        trainer = assemble_trainer(inputs, resources, console)
        if trainer is None:
            return RunResult(str(inputs.folder.path), inputs.folder.status()["step"])
        with inputs.stop.listening():
            trainer.train()
        return RunResult(str(inputs.folder.path), trainer.progress.step, trainer.journal.validation)


@contextmanager
def checked_inputs(resolved: Resolved, console: Console) -> Iterator[RunInputs]:
    """The locked run folder, the rows and the rewards. Nothing is written yet."""
    resolved.require("model_name_or_path", "data_file_paths", "output_dir")
    settings = resolved.settings
    if (ranks := resolved.batch.ranks) > 1:
        if is_under_torchrun():
            fix = f"Start one process; --prompts_per_step {resolved.batch.prompts_per_step} keeps the batch."
            raise InputError("setting-unsupported", f"Training on {ranks} ranks is not supported yet.", fix)
        message = f"The settings ask for {ranks} devices. One process trains on one device, with the same batch."
        console.report(Finding("warning", "single-process", message, "`vlm-grpo check` forecasts its memory."))
    stop = StopRequest()
    folder = RunFolder(Path(str(settings.output_dir)).expanduser())
    with folder.locked():
        checkpoint = folder.starting_point(settings, console.report)
        if checkpoint:
            require_same_settings(checkpoint, settings, console.report)
        else:
            require_model_folder(str(settings.model_name_or_path))
        with opened_rows(resolved, stop, console) as (rows, scorer):
            rows = rows.passing([LabelCheck(scorer, settings)], "Checking rows", settings, console)
            rows.for_training(settings, console)  # only to say early when there are too few
            raise_errors(console.errors)
            scorer.column_names = rows.columns
            yield RunInputs(settings, folder, checkpoint, rows, scorer, stop)


@contextmanager
def opened_rows(resolved: Resolved, stop: StopRequest, console: Console) -> Iterator[tuple[RunRows, Scorer]]:
    os.environ.update(resolved.environment)
    settings = resolved.settings
    with (
        closing(open_training_rows(settings)) as training,
        closing(open_held_out_rows(settings)) as held_out,
        closing(Scorer(settings, stop, resolved.functions)) as scorer,
    ):
        for finding in training.findings + held_out.findings:
            console.report(finding)
        for file in sorted(training.files & held_out.files):
            message = "This file is both trained on and held out, so validation will flatter the model."
            console.report(Finding("warning", "held-out-overlap", message, "Use --val_split_ratio instead.", file))
        scorer.load_plugins()
        yield RunRows(training, held_out), scorer
