"""Writing a run's checkpoints, exports and final model. All ranks take part, and the main rank writes."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding
from vlm_grpo.models.group import Group
from vlm_grpo.resolver.resolve import saved_settings_yaml
from vlm_grpo.rollout.records import write_groups
from vlm_grpo.training.checkpoints import weights
from vlm_grpo.training.checkpoints.inputs import Fingerprints
from vlm_grpo.training.checkpoints.manifest import Manifest, Progress, step_of, write_manifest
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
        if step > self.saved_step and not self.settings.debug_rollout:
            message = f"The run could not save before it stopped, so {self._describe_lost_steps(step)}."
            fix = "Lower --save_minutes or --save_steps to lose fewer steps next time."
            self.console.report(Finding("warning", "steps-lost", message, fix))

    def _describe_lost_steps(self, step: int) -> str:
        count = step - self.saved_step
        start = f"checkpoint-{self.saved_step}" if self.saved_step else "the beginning"
        steps = "1 finished step is" if count == 1 else f"{count} finished steps are"
        return f"{steps} lost, and the next launch starts from {start}"

    def checkpoint(self, progress: Progress, unfinished: list[Group], is_timed: bool = False) -> None:
        """`unfinished` holds the current rollout's groups if later steps will reuse them, and is empty if not."""
        settings, step = self.settings, progress.step
        if step == self.saved_step:
            return
        resumable = not settings.save_only_model
        manifest = Manifest(
            progress,
            settings.model_dump(),
            self.data_fingerprint,
            self.start_fingerprint,
            resumable,
            data_inputs=self.data_inputs,
            code_inputs=self.code_inputs,
            split_keys=self.split_keys,
            is_timed=is_timed,
        )
        with self._staging(step, partial(self._new_checkpoint, step)) as staging:
            weights.save_policy(self.learner.engine, self.processor, staging)
            checksums = {}
            if resumable:
                checksums = weights.save_training_state(self.learner, staging, settings.sync_ref_model)
            if staging:
                (staging / "config.yaml").write_text(saved_settings_yaml(settings), encoding="utf-8")
                if resumable and unfinished:
                    write_groups(staging / weights.UNFINISHED_ROLLOUT, unfinished, with_experts=True)
                write_manifest(staging, replace(manifest, checksums=checksums))
        self.saved_step, self._saved_at = step, time.monotonic()
        if staging:
            best = progress.best_step if settings.keep_best_checkpoint else None
            with self.learner.engine.world.using_disk():
                self.folder.prune("checkpoint", settings.save_total_limit, best)
            self.console.say(f"Saved {self.folder.path / f'checkpoint-{step}'}")
        self.learner.engine.world.barrier()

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
        world.announce(f"save after step {step}")
        if world.is_main:
            with world.using_disk(), on_main() as folder:
                yield folder
        else:
            yield None
        world.barrier()
