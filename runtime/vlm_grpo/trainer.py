"""The one loop: sample, score, weigh, update, log, save."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import torch

from vlm_grpo.algorithms.advantages import grpo_advantages
from vlm_grpo.checkpoints import weights
from vlm_grpo.checkpoints.manifest import Checkpoint, Manifest, seal
from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.resolve import settings_yaml
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.order import rows_of_rollout
from vlm_grpo.evaluation.held_out import answer_held_out_rows
from vlm_grpo.findings import Failure
from vlm_grpo.interrupts import Interrupted, StopRequest
from vlm_grpo.learner.learner import Learner
from vlm_grpo.learner.optimizer import Update
from vlm_grpo.models.device import out_of_memory, peak_memory, synchronize
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.drawing import Request
from vlm_grpo.rollout.group import Group
from vlm_grpo.rollout.records import read_groups, write_groups
from vlm_grpo.rollout.sampler import Sampler
from vlm_grpo.rollout.scoring import score_groups
from vlm_grpo.tracking import metrics as log
from vlm_grpo.tracking.console import Console
from vlm_grpo.tracking.watch import GAP_LIMIT_BF16, GAP_LIMIT_FP32, Watch

_PHASES = ("data", "sample", "reward", "reference", "update")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    rows: RunRows
    total_steps: int
    learning_rate: Callable[[int], float]
    start_fingerprint: str


class Trainer:
    """A step is one optimizer update. Each rollout serves `num_iterations` of them."""

    def __init__(
        self,
        plan: Plan,
        encoder: Encoder,
        sampler: Sampler,
        scorer: Scorer,
        learner: Learner,
        folder: RunFolder,
        console: Console,
        stop: StopRequest,
    ) -> None:
        self.plan, self.settings = plan, plan.settings
        self.encoder, self.sampler, self.scorer, self.learner = encoder, sampler, scorer, learner
        self.folder, self.console, self.stop = folder, console, stop
        self.step = 0
        self.validation: list[log.Metrics] = []
        self._groups: list[Group] = []
        self._saved_step = 0
        self._prompts_per_step = plan.settings.prompts_per_step or 1
        self._steps_an_epoch = len(plan.rows.training) // self._prompts_per_step * self.settings.num_iterations
        self._recent_seconds: deque[float] = deque(maxlen=20)
        exact = learner.policy.model.dtype == torch.float32
        self._watch = Watch(
            console.report, self.settings.max_nonfinite_steps, GAP_LIMIT_FP32 if exact else GAP_LIMIT_BF16
        )

    def continue_from(self, checkpoint: Checkpoint) -> None:
        self.step = self._saved_step = checkpoint.manifest.step
        self._watch.skips_in_a_row = checkpoint.manifest.skips_in_a_row
        if self._is_mid_rollout():
            self._groups = read_groups(checkpoint.path / weights.UNFINISHED_ROLLOUT, self._encode_prompts())
        self.console.say(f"Resuming from {checkpoint.path}")

    def train(self) -> None:
        self.folder.begin(self.settings, self.step)
        try:
            self._loop()
        except (Interrupted, Failure) as cause:
            # After non-finite values the weights are suspect, and saving them would hide the last good ones.
            if isinstance(cause, Interrupted) or cause.findings[0].code not in ("non-finite", "save-failed"):
                self._save_checkpoint()
            raise
        with self.folder.final_model(self.step) as staging:
            weights.save_final_model(self.learner.policy, self.encoder.processor, staging)

    def _loop(self) -> None:
        settings, total = self.settings, self.plan.total_steps
        if self.step == 0 and settings.eval_on_start:
            self._evaluate()
        with self.console.counting(settings.run_name or "Training", total, self.step) as advance:
            while self.step < total:
                self.stop.check()
                metrics, update = self._take_step()
                self._log(metrics, update)
                advance(log.rewards_summary(metrics))
                self._watch.observe(metrics, update)
                if self.step < total and self._is_due(settings.eval_strategy, settings.eval_steps):
                    self._evaluate()
                # Saving suspect weights could prune the last good checkpoint.
                if self._is_due(settings.save_strategy, settings.save_steps) and not update.skipped:
                    self._save_checkpoint()
        if settings.save_strategy != "no":
            self._save_checkpoint()
        self._evaluate()

    def _take_step(self) -> tuple[log.Metrics, Update]:
        settings, device = self.settings, self.learner.policy.device
        clock = log.Stopwatch(lambda: synchronize(device), _PHASES)
        learning_rate = self.plan.learning_rate(self.step)
        try:
            if not self._is_mid_rollout():
                self._groups = self._roll_out(clock)
            with clock.phase("update"):
                losses = self.learner.accumulate_gradients(self._groups)
        except torch.OutOfMemoryError as error:
            raise out_of_memory(clock.current, error) from error
        with clock.phase("update"):
            update = self.learner.apply_gradients(learning_rate)
        self.step += 1
        if settings.sync_ref_model and settings.beta and self.step % settings.ref_model_sync_steps == 0:
            self.learner.move_reference(settings.ref_model_mixup_alpha)
        if not self._is_mid_rollout():
            self.learner.end_rollout()
        return {
            "step": self.step,
            "epoch": self.step / self._steps_an_epoch,
            **losses,
            "grad_norm": update.grad_norm,
            "learning_rate": learning_rate,
            "weights_changed": update.share_changed,
            "update_skipped": int(update.skipped),
            **log.reward_metrics(self._groups),
            **log.spread_metrics(self._groups),
            **clock.metrics(),
            **peak_memory(device),
        }, update

    def _roll_out(self, clock: log.Stopwatch) -> list[Group]:
        settings = self.settings
        with clock.phase("data"):
            requests = [
                Request(prompt, settings.num_generations, (settings.seed, self.step, slot))
                for slot, prompt in enumerate(self._encode_prompts())
            ]
        with clock.phase("sample"):
            groups = self.sampler.sample(requests, policy_version=self.step)
        with clock.phase("reward"):
            score_groups(self.scorer, groups, seed=(settings.seed * 1_000_003 + self.step) % 2**32)
            rewards = torch.tensor([[c.score.total for c in g.completions] for g in groups], dtype=torch.float64)
            for group, advantages in zip(groups, grpo_advantages(rewards).tolist(), strict=True):
                for completion, advantage in zip(group.completions, advantages, strict=True):
                    completion.advantage = advantage
        with clock.phase("reference"):
            self.learner.score_with_reference(groups)
        return groups

    def _encode_prompts(self) -> list[Prompt]:
        rows, rollout = self.plan.rows.training, self.step // self.settings.num_iterations
        indices = rows_of_rollout(rollout, len(rows), self._prompts_per_step, self.settings.order_seed)
        return [self.encoder.encode(rows[index]) for index in indices]

    def _is_mid_rollout(self) -> bool:
        return self.step % self.settings.num_iterations != 0

    def _is_due(self, strategy: str, steps: int | None) -> bool:
        interval = {"steps": steps, "epoch": self._steps_an_epoch, "no": None}[strategy]
        return interval is not None and self.step % interval == 0

    def _log(self, metrics: log.Metrics, update: Update) -> None:
        settings = self.settings
        log.append_metrics(self.folder.metrics, metrics)
        every = settings.save_rollouts_steps * settings.num_iterations
        if update.skipped or (every and (self.step - 1) % every == 0):
            write_groups(self.folder.rollout_file(self.step), self._groups)
        self._recent_seconds.append(metrics["time/step"])
        if self.step % settings.logging_steps == 0:
            self.console.say(log.step_line(metrics, self.plan.total_steps, fmean(self._recent_seconds)))
            for completion in self._groups[0].completions if settings.log_completions else ():
                self.console.say(f"  {completion.score.total:.3f}  {completion.text!r}")

    def _evaluate(self) -> None:
        rows = self.plan.rows.held_out
        if not len(rows):
            return
        end_batch = self.learner.policy.features.end_batch
        groups = answer_held_out_rows(
            rows, self.encoder, self.sampler, self.scorer, self.step, end_batch, self.console
        )
        metrics = {"step": self.step, "rows": len(rows), **log.reward_metrics(groups)}
        self.validation.append(metrics)
        log.append_metrics(self.folder.validation, metrics)
        if self.settings.save_rollouts_steps:
            write_groups(self.folder.rollout_file(self.step, held_out=True), groups)
        self.console.say(f"Held out, after {self.step} steps: {log.rewards_summary(metrics)}")

    def _save_checkpoint(self) -> None:
        if self.step == self._saved_step:
            return
        settings = self.settings
        manifest = Manifest(
            self.step,
            self.plan.total_steps,
            settings.model_dump(),
            self.plan.rows.fingerprint,
            self.plan.start_fingerprint,
            resumable=not settings.save_only_model,
            skips_in_a_row=self._watch.skips_in_a_row,
        )
        with self.folder.new_checkpoint(self.step) as staging:
            weights.save_policy(self.learner.policy, self.encoder.processor, staging)
            (staging / "config.yaml").write_text(settings_yaml(settings), encoding="utf-8")
            if manifest.resumable:
                weights.save_training_state(self.learner, staging, settings.sync_ref_model)
                if self._is_mid_rollout():
                    write_groups(staging / weights.UNFINISHED_ROLLOUT, self._groups)
            seal(staging, manifest)
        self._saved_step = self.step
        self.folder.prune(settings.save_total_limit)
        self.console.say(f"Saved {self.folder.path / f'checkpoint-{self.step}'}")
