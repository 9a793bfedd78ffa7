"""Writing a run's checkpoints, exports and final model. All ranks take part.

Several ranks write a checkpoint together, in the background. The main rank writes everything else while they wait.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding
from vlm_grpo.models.group import Group
from vlm_grpo.resolver.resolve import saved_settings_yaml
from vlm_grpo.rollout.records import lines_on_main, write_lines
from vlm_grpo.rollout.sources import Backlog
from vlm_grpo.training.background import Background, is_shared
from vlm_grpo.training.checkpoints import queued, weights
from vlm_grpo.training.checkpoints.inputs import Fingerprints
from vlm_grpo.training.checkpoints.manifest import SHARDED_VERSION, Manifest, Progress, step_of, write_manifest
from vlm_grpo.training.checkpoints.rank_share import RankShare, TrainingState, fits_on_host
from vlm_grpo.training.checkpoints.run_folder import RunFolder
from vlm_grpo.training.learner.learner import Learner


@dataclass
class Saver:
    settings: Settings
    folder: RunFolder
    learner: Learner
    processor: Any
    console: Console
    data_fingerprint: str
    start_fingerprint: str
    data_inputs: Fingerprints
    code_inputs: Fingerprints
    split_keys: list[int]
    saved_step: int = 0
    _saved_at: float = field(default_factory=time.monotonic)
    _started_step: int | None = None  # of the checkpoint that is being written in the background

    @cached_property
    def _background(self) -> Background:
        return Background("checkpoint", self.learner.engine.world)

    @cached_property
    def _is_shared(self) -> bool:
        world = self.learner.engine.world
        return world.size > 1 and is_shared(self.folder.path, world)

    def poll(self) -> None:
        """Raises if the checkpoint that is being written has failed."""
        if self._background.is_done():
            self.finish()

    def finish(self) -> None:
        """Waits until the checkpoint that is being written is complete."""
        if (step := self._started_step) is not None and self._background.has_job:
            self.learner.engine.world.announce(f"save after step {step}")
            self._background.finish()
            self.saved_step, self._started_step = step, None

    def close(self) -> None:
        """After a failure, the checkpoint that is being written may still be completed."""
        self._background.close()

    def begin(self, progress: Progress) -> None:
        self.folder.begin(self.settings, progress.step, progress.validated_step == progress.step)

    def is_due_by_clock(self) -> bool:
        """The main rank's clock decides for all ranks."""
        if not self.settings.save_minutes or self.settings.save_strategy == "no":
            return False
        return self.learner.engine.world.broadcast(
            time.monotonic() - self._saved_at > 60 * self.settings.save_minutes
        )

    def announce_last_save(self, step: int, further_updates: int) -> None:
        """Say in advance what would be lost, because a scheduler may kill the job before the save ends."""
        if step > self.saved_step:
            self.console.say(
                "Saving a checkpoint before stopping. "
                f"If the job is killed first, {self._describe_lost_steps(step)}."
            )
            if further_updates:
                message = (
                    f"Step {step + 1} failed after {further_updates} of its updates, which checkpoint-{step} "
                    "includes. "
                    "Resuming repeats that step, so the result differs slightly from an uninterrupted run."
                )
                self.console.report(Finding("warning", "step-unfinished", message, "None needed."))

    def report_lost_steps(self, step: int) -> None:
        self.close()
        if (started := self._started_step) and (self.folder.path / f"checkpoint-{started}").exists():
            self.saved_step = started
        if step > self.saved_step and not self.settings.debug_rollout:
            message = f"The run could not save before it stopped, so {self._describe_lost_steps(step)}."
            fix = "Lower --save_minutes or --save_steps to lose fewer steps next time."
            self.console.report(Finding("warning", "steps-lost", message, fix))

    def _describe_lost_steps(self, step: int) -> str:
        count = step - self.saved_step
        start = f"checkpoint-{self.saved_step}" if self.saved_step else "the beginning"
        steps = "1 finished step is" if count == 1 else f"{count} finished steps are"
        return f"{steps} lost, and the next launch starts from {start}"

    def checkpoint(
        self, progress: Progress, unfinished: list[Group], backlog: Backlog, is_timed: bool = False
    ) -> None:
        """`unfinished` holds the current rollout's groups if later steps will reuse them, and is empty if not."""
        settings, step = self.settings, progress.step
        if step == self.saved_step or (step == self._started_step and self._background.has_job):
            return
        self.finish()
        resumable = not settings.save_only_model
        manifest = Manifest(
            copy.deepcopy(progress),
            settings.model_dump(),
            self.data_fingerprint,
            self.start_fingerprint,
            resumable,
            data_inputs=self.data_inputs,
            code_inputs=self.code_inputs,
            split_keys=self.split_keys,
            queued_rounds=backlog.rounds if resumable else [],
            is_timed=is_timed,
        )
        lines = (
            lines_on_main(unfinished, self.learner.owners, with_experts=True) if resumable and unfinished else []
        )
        engine = self.learner.engine
        state = weights.training_state(self.learner, settings.sync_ref_model) if resumable else {}
        queue = queued.own_files(backlog, engine.world) if resumable else {}
        if self._is_shared and self._can_copy(state):
            self._start_writing(replace(manifest, format_version=SHARDED_VERSION), state, lines, queue)
            self._started_step, self._saved_at = step, time.monotonic()
            return
        queue = queued.files_on_main(queue, engine.world) if manifest.queued_rounds else {}
        with self._staging(step, partial(self._new_checkpoint, step)) as staging:
            weights.save_policy(engine, self.processor, staging)
            checksums = weights.save_training_state(state, staging, engine.world.tick)
            if staging:
                self._write_small_files(staging, lines)
                checksums |= queued.write_files(staging, queue)
                write_manifest(staging, replace(manifest, checksums=checksums))
        self.saved_step, self._saved_at = step, time.monotonic()
        if staging:
            with engine.world.using_disk():
                self._prune(progress)
        engine.world.barrier()

    def _can_copy(self, state: TrainingState) -> bool:
        if fits_on_host(self.learner.engine, state):
            return True
        message = "A node has no memory for a copy of its part of the checkpoint, so training waits for the save."
        self.console.report(Finding("note", "slow-save", message, "Free some host memory, or save less often."))
        return False

    def _start_writing(
        self, manifest: Manifest, state: TrainingState, lines: list[str], queue: queued.Files
    ) -> None:
        engine, step = self.learner.engine, manifest.progress.step
        world = engine.world
        world.announce(f"save after step {step}")
        with ExitStack() as stack:
            with world.using_disk() if world.is_main else nullcontext():
                staging = stack.enter_context(self._new_checkpoint(step)) if world.is_main else None
                weights.save_policy(engine, self.processor, staging, False)
                if staging:
                    self._write_small_files(staging, lines)
            folder = self.folder.path / world.broadcast(staging and staging.name)
            share = RankShare.copied(engine, state)
            self._background.start(partial(self._write_share, share, queue, folder, manifest, stack.pop_all()))

    def _write_share(
        self, share: RankShare, queue: queued.Files, folder: Path, manifest: Manifest, staging: ExitStack
    ) -> None:
        """Leaving `staging` gives the checkpoint its name, so the main rank first waits for all ranks."""
        with staging, self.folder.reporting_write_errors(f"checkpoint-{manifest.progress.step}"):
            own = share.write(folder) | queued.write_files(folder, queue)
            if not (by_rank := self._background.results_on_main(own)):
                return
            checksums = {name: checksum for files in by_rank for name, checksum in files.items()}
            write_manifest(folder, replace(manifest, checksums=checksums))
        self._prune(manifest.progress)

    def _write_small_files(self, folder: Path, unfinished_rollout: list[str]) -> None:
        (folder / "config.yaml").write_text(saved_settings_yaml(self.settings), encoding="utf-8")
        if unfinished_rollout:
            write_lines(folder / weights.UNFINISHED_ROLLOUT, unfinished_rollout)

    def _prune(self, progress: Progress) -> None:
        best = progress.best_step if self.settings.keep_best_checkpoint else None
        self.folder.prune("checkpoint", self.settings.save_total_limit, best)
        self.console.say(f"Saved {self.folder.path / f'checkpoint-{progress.step}'}")

    def _new_checkpoint(self, step: int) -> AbstractContextManager[Path]:
        if self.folder.make_room(self.console.report):
            self.saved_step = max((step_of(path) or 0 for path in self.folder.checkpoints()), default=0)
        return self.folder.new_folder(f"checkpoint-{step}")

    def export(self, step: int) -> None:
        if self.learner.engine.world.broadcast((self.folder.path / f"hf-step-{step}").exists()):
            return
        with self._staging(step, lambda: self.folder.new_folder(f"hf-step-{step}")) as staging:
            weights.save_merged_model(self.learner.engine, self.processor, staging)
        if staging:
            with self.learner.engine.world.using_disk():
                self.folder.prune("hf-step", self.settings.hf_max_keep)

    def final_model(self, progress: Progress) -> None:
        engine, step = self.learner.engine, progress.step
        new_folder = partial(self.folder.final_model, step, progress.best_step, self.start_fingerprint)
        with self._staging(step, new_folder) as staging:
            weights.save_merged_model(engine, self.processor, staging)
            if engine.policy.lora:
                weights.save_policy(engine, self.processor, staging and staging / "adapter")

    @contextmanager
    def _staging(self, step: int, on_main: Callable[[], AbstractContextManager[Path]]) -> Iterator[Path | None]:
        """All ranks wait until the main rank has finished writing, because a rank that exits would end the job."""
        world = self.learner.engine.world
        self.finish()
        world.announce(f"save after step {step}")
        if world.is_main:
            with world.using_disk(), on_main() as folder:
                yield folder
        else:
            yield None
        world.barrier()
