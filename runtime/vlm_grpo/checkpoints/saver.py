"""Writing a run's checkpoints, exports and final model. All ranks take part, and the main one writes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_grpo.checkpoints import weights
from vlm_grpo.checkpoints.manifest import Manifest, Progress, seal
from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.resolve import saved_settings_yaml
from vlm_grpo.config.schema import Settings
from vlm_grpo.learner.learner import Learner
from vlm_grpo.rollout.group import Group
from vlm_grpo.rollout.records import write_groups
from vlm_grpo.tracking.console import Console


@dataclass
class Saver:
    settings: Settings
    folder: RunFolder
    learner: Learner
    processor: Any
    console: Console
    data_fingerprint: str
    start_fingerprint: str
    saved_step: int = 0

    def checkpoint(self, progress: Progress, unfinished: list[Group]) -> None:
        """`unfinished` is the rollout, when it has steps left to serve."""
        settings, step = self.settings, progress.step
        if step == self.saved_step:
            return
        resumable = not settings.save_only_model
        manifest = Manifest(
            progress, settings.model_dump(), self.data_fingerprint, self.start_fingerprint, resumable
        )
        with self._staging(step, lambda: self.folder.new_folder(f"checkpoint-{step}")) as staging:
            weights.save_policy(self.learner.engine, self.processor, staging)
            if resumable:
                weights.save_training_state(self.learner, staging, settings.sync_ref_model)
            if staging:
                (staging / "config.yaml").write_text(saved_settings_yaml(settings), encoding="utf-8")
                if resumable and unfinished:
                    write_groups(staging / weights.UNFINISHED_ROLLOUT, unfinished, with_experts=True)
                seal(staging, manifest)
        self.saved_step = step
        if staging:
            best = progress.best_step if settings.keep_best_checkpoint else None
            self.folder.prune("checkpoint", settings.save_total_limit, best)
            self.console.say(f"Saved {self.folder.path / f'checkpoint-{step}'}")

    def export(self, step: int) -> None:
        if self.learner.engine.world.broadcast((self.folder.path / f"hf-step-{step}").exists()):
            return
        with self._staging(step, lambda: self.folder.new_folder(f"hf-step-{step}")) as staging:
            weights.save_merged_model(self.learner.engine, self.processor, staging)
        if staging:
            self.folder.prune("hf-step", self.settings.hf_max_keep)

    def final_model(self, progress: Progress) -> None:
        engine, step = self.learner.engine, progress.step
        with self._staging(step, lambda: self.folder.final_model(step, progress.best_step)) as staging:
            weights.save_merged_model(engine, self.processor, staging)
            if engine.policy.lora:
                weights.save_policy(engine, self.processor, staging and staging / "adapter")

    def _staging(
        self, step: int, on_main: Callable[[], AbstractContextManager[Path]]
    ) -> AbstractContextManager[Path | None]:
        world = self.learner.engine.world
        world.announce(f"save after step {step}")
        return on_main() if world.is_main else nullcontext()
