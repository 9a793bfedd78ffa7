"""From settings to a finished run. Whatever can fail cheaply is tried before torch is imported."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from vlm_grpo.checkpoints.inputs import Fingerprints, code_fingerprints
from vlm_grpo.checkpoints.manifest import Checkpoint, open_checkpoint
from vlm_grpo.checkpoints.resuming import as_it_was_run, note_changed_code, require_same_settings
from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.earlier_runs import kept_on_resume
from vlm_grpo.config.resolve import Resolved
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import open_held_out_rows, open_training_rows
from vlm_grpo.findings import Finding, InputError, raise_errors
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.models.names import require_model_folder
from vlm_grpo.preflight.label_form import choose_label_forms, sampled_rows
from vlm_grpo.preflight.labels import LabelCheck
from vlm_grpo.preflight.ranking import RankingCheck
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.ranks.world import World, joined_world
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.tracking.console import Console
from vlm_grpo.tracking.findings_log import FindingsLog


@dataclass(frozen=True)
class RunInputs:
    settings: Settings
    folder: RunFolder
    checkpoint: Checkpoint | None
    rows: RunRows
    scorer: Scorer
    stop: StopRequest
    world: World
    code_inputs: Fingerprints


@dataclass(frozen=True)
class RunResult:
    output_dir: str
    step: int
    # The rows of validation.jsonl that this call wrote.
    validation: list[dict[str, float]] = field(default_factory=list)


def run_training(resolved: Resolved, console: Console) -> RunResult:
    with FindingsLog(console) as findings, joined_world(resolved.settings, console) as world:
        if (ranks := resolved.batch.ranks) > world.size:
            message = (
                f"The settings ask for {ranks} devices. One process trains on one device, with the same batch."
            )
            console.report(Finding("warning", "single-process", message, "`vlm-grpo check` forecasts its memory."))
        world.connect_devices()
        with checked_inputs(resolved, console, world) as inputs, ExitStack() as resources:
            from vlm_grpo.assembly import assemble_trainer

            world.announce("loading")
            trainer = assemble_trainer(inputs, resources, console)
            if trainer is None:
                assert inputs.checkpoint is not None
                return RunResult(str(inputs.folder.path), inputs.checkpoint.manifest.progress.step)
            with inputs.stop.listening():
                trainer.train(findings)
                world.barrier()
            return RunResult(str(inputs.folder.path), trainer.progress.step, trainer.journal.validation)


@contextmanager
def checked_inputs(resolved: Resolved, console: Console, world: World | None = None) -> Iterator[RunInputs]:
    """The locked run folder, the rows and the rewards. Nothing is written yet."""
    resolved.require("model_name_or_path", "data_file_paths", "output_dir")
    settings, world = resolved.settings, world or World()
    stop = StopRequest(world.tick)
    folder = RunFolder(Path(str(settings.output_dir)).expanduser())
    with folder.locked() if world.is_main else nullcontext():
        checkpoint = _starting_point(folder, settings, world, console)
        world.announce("checking rows")
        if checkpoint:
            settings = kept_on_resume(checkpoint.manifest.settings, settings, console.report)
            resolved = replace(resolved, settings=(settings := as_it_was_run(checkpoint, settings)))
            require_same_settings(checkpoint, settings, console.report)
        else:
            require_model_folder(str(settings.model_name_or_path))
        with opened_rows(resolved, stop, console) as (rows, scorer):
            checks = [LabelCheck(scorer, settings), RankingCheck(scorer)]
            rows = rows.passing(checks, "Checking rows", settings, console)
            rows.for_training(settings, console)  # only to say early when there are too few
            raise_errors(console.errors)
            scorer.column_names = rows.columns
            code = code_fingerprints(settings, resolved.functions)
            if checkpoint:
                note_changed_code(checkpoint, code, console.report)
            yield RunInputs(settings, folder, checkpoint, rows, scorer, stop, world, code)


def _starting_point(folder: RunFolder, settings: Settings, world: World, console: Console) -> Checkpoint | None:
    with world.using_disk() if world.is_main else nullcontext():
        chosen = folder.starting_point(settings, console.report) if world.is_main else None
    path = world.broadcast(chosen and str(chosen.path))
    if world.is_main or path is None:
        return chosen
    if not Path(path).is_dir():
        fix = "Keep --output_dir on a file system that all nodes share, or copy the checkpoint to each."
        raise InputError("checkpoint-incomplete", f"Rank {world.rank} cannot see this checkpoint.", fix, path)
    return open_checkpoint(Path(path), verify=False)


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
        scorer.load_plugins()
        choose_label_forms(scorer, sampled_rows(training, held_out), console.report)
        yield RunRows(training, held_out), scorer
