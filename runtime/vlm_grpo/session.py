"""From settings to a finished run. Whatever can fail cheaply is tried before torch is imported or weights load."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from vlm_grpo.checkpoints.resuming import require_same_rows, require_same_settings
from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.resolve import Resolved
from vlm_grpo.data.dataset import open_held_out_rows, open_training_rows
from vlm_grpo.findings import InputError
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.tracking.console import Console


@dataclass(frozen=True)
class RunResult:
    output_dir: str
    step: int
    # The rows of validation.jsonl that this call wrote.
    validation: list[dict[str, float]] = field(default_factory=list)


def run_training(resolved: Resolved, console: Console) -> RunResult:
    resolved.require("model_name_or_path", "data_file_paths", "output_dir")
    settings = resolved.settings
    if resolved.batch.ranks > 1:
        message = f"Training on {resolved.batch.ranks} ranks is not supported yet."
        fix = f"Start one process; --prompts_per_step {resolved.batch.prompts_per_step} keeps the batch."
        raise InputError("setting-unsupported", message, fix)
    os.environ.update(resolved.environment)
    stop = StopRequest()
    folder = RunFolder(Path(str(settings.output_dir)).expanduser())
    with ExitStack() as stack:
        stack.enter_context(folder.locked())
        checkpoint = folder.starting_point(settings, console.report)
        if checkpoint:
            require_same_settings(checkpoint, settings, console.report)
        training = stack.enter_context(closing(open_training_rows(settings)))
        held_out = stack.enter_context(closing(open_held_out_rows(settings)))
        scorer = stack.enter_context(closing(Scorer(settings, stop)))
        scorer.load_plugins()
        rows = RunRows(training, held_out)
        rows = rows.passing(lambda row, _: scorer.check_label(row), "Checking rows", settings, console)

        from vlm_grpo.assembly import assemble_trainer, open_model

        source, encoder = open_model(settings, checkpoint)
        rows = rows.passing(encoder.check_fits, "Measuring prompts", settings, console).with_split(settings)
        if checkpoint:
            require_same_rows(checkpoint, rows.fingerprint)
        scorer.column_names = rows.columns
        trainer = assemble_trainer(settings, source, encoder, rows, scorer, folder, checkpoint, console, stop)
        if trainer is None:
            return RunResult(str(folder.path), folder.status()["step"])
        with stop.listening():
            trainer.train()
        return RunResult(str(folder.path), trainer.step, trainer.validation)
