"""Running a training job from its settings. Cheap checks run before torch is imported."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from vlm_grpo.config.components import DataConfig, EnvironmentConfig, RewardConfig, WorldConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, raise_errors
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.data.dataset import open_held_out_rows, open_training_rows
from vlm_grpo.distributed.world import World, joined_world
from vlm_grpo.models.names import require_model_folder
from vlm_grpo.resolver.earlier_runs import kept_on_resume
from vlm_grpo.resolver.resolve import Resolved
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.training.checkpoints.inputs import Fingerprints, code_fingerprints
from vlm_grpo.training.checkpoints.manifest import Checkpoint, open_checkpoint
from vlm_grpo.training.checkpoints.resuming import note_changed_code, preserve_single_turn, require_same_settings
from vlm_grpo.training.checkpoints.run_folder import RunFolder
from vlm_grpo.training.preflight.label_form import choose_label_forms, sampled_rows
from vlm_grpo.training.preflight.labels import LabelCheck
from vlm_grpo.training.preflight.ranking import RankingCheck
from vlm_grpo.training.preflight.rows import RunRows
from vlm_grpo.training.preflight.shared_scan import SharedScans
from vlm_grpo.training.tracking.findings_log import FindingsLog


@dataclass(frozen=True)
class RunInputs:
    settings: Settings
    folder: RunFolder
    checkpoint: Checkpoint | None
    rows: RunRows
    rewards: RewardSources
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
    with FindingsLog(console) as findings, joined_world(WorldConfig.of(resolved.settings), console) as world:
        if (ranks := resolved.batch.ranks) > world.size:
            message = (
                f"The settings ask for {ranks} devices, but this is a single process. "
                "It trains on one device, with the same total batch."
            )
            console.report(
                Finding("warning", "single-process", message, "`vlm-grpo check` estimates the memory needed.")
            )
        world.connect_devices()
        with checked_inputs(resolved, console, world) as inputs, ExitStack() as resources:
            from vlm_grpo.training.build import assemble_trainer

            world.announce("loading")
            trainer = assemble_trainer(inputs, resources, console)
            if trainer is None:
                assert inputs.checkpoint is not None
                return RunResult(str(inputs.folder.path), inputs.checkpoint.manifest.progress.step)
            with inputs.stop.listening():
                trainer.train(findings)
                world.barrier()
            return RunResult(str(inputs.folder.path), trainer.progress.step, trainer.logger.validation)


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
            resolved = replace(resolved, settings=(settings := preserve_single_turn(checkpoint, settings)))
            require_same_settings(checkpoint, settings, console.report)
        else:
            require_model_folder(str(settings.model_name_or_path))
        if settings.teacher_model:
            require_model_folder(settings.teacher_model, "Correct --teacher_model.")
        with opened_rows(resolved, stop, console) as (rows, rewards):
            checks = [LabelCheck(rewards, settings), RankingCheck(rewards.scorer)]
            rows = replace(rows, shared=SharedScans.of(rows.training.followed_by(rows.held_out), settings, world))
            rows = rows.passing(checks, "Checking rows", settings, console)
            rows.for_training(settings, console)  # called only to report early if there are too few rows
            raise_errors(console.errors)
            rewards.scorer.column_names = rows.columns
            code = code_fingerprints(settings, resolved.functions)
            if checkpoint:
                note_changed_code(checkpoint, code, console.report)
            yield RunInputs(settings, folder, checkpoint, rows, rewards, stop, world, code)


def _starting_point(folder: RunFolder, settings: Settings, world: World, console: Console) -> Checkpoint | None:
    with world.using_disk() if world.is_main else nullcontext():
        chosen = folder.starting_point(settings, console.report) if world.is_main else None
    path = world.broadcast(chosen and str(chosen.path))
    if world.is_main or path is None:
        return chosen
    if not Path(path).is_dir():
        fix = "Keep --output_dir on a file system that all nodes share, or copy the checkpoint to each node."
        raise InputError("checkpoint-incomplete", f"Rank {world.rank} cannot see this checkpoint.", fix, path)
    return open_checkpoint(Path(path), verify=False)


@contextmanager
def opened_rows(
    resolved: Resolved, stop: StopRequest, console: Console
) -> Iterator[tuple[RunRows, RewardSources]]:
    os.environ.update(resolved.environment)
    settings, data = resolved.settings, DataConfig.of(resolved.settings)
    with (
        closing(open_training_rows(data)) as training,
        closing(open_held_out_rows(data)) as held_out,
        closing(
            RewardSources(RewardConfig.of(settings), EnvironmentConfig.of(settings), stop, resolved.functions)
        ) as rewards,
    ):
        for finding in training.findings + held_out.findings:
            console.report(finding)
        rewards.scorer.load_plugins()
        choose_label_forms(rewards.scorer, sampled_rows(training, held_out), console.report)
        yield RunRows(training, held_out), rewards
