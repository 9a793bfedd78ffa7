"""The one loop: sample, score, weigh, update, log, save."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from vlm_grpo.algorithms.kl import adapted_coefficient
from vlm_grpo.checkpoints.manifest import Progress
from vlm_grpo.checkpoints.saver import Saver
from vlm_grpo.config.schema import Settings
from vlm_grpo.evaluation.held_out import Validator
from vlm_grpo.findings import Failure
from vlm_grpo.interrupts import Interrupted, StopRequest
from vlm_grpo.learner.learner import Learner
from vlm_grpo.learner.optimizer import Update
from vlm_grpo.learner.sampler_check import gap_limit, require_agreement
from vlm_grpo.learner.stepping import update_on_rollout, weigh_rollout
from vlm_grpo.learner.weighing import gap_metrics
from vlm_grpo.models.device import naming_out_of_memory, peak_memory, synchronize
from vlm_grpo.models.host_heap import keeping_freed_memory
from vlm_grpo.ranks.world import World
from vlm_grpo.rollout.choice import Samplers
from vlm_grpo.rollout.group import Group, completions_of
from vlm_grpo.rollout.sources import RolloutSource
from vlm_grpo.tracking.console import Console
from vlm_grpo.tracking.findings_log import FindingsLog
from vlm_grpo.tracking.journal import Journal
from vlm_grpo.tracking.metrics import Metrics, Stopwatch, rewards_summary
from vlm_grpo.tracking.watch import Watch

_PHASES = ("sync", "data", "sample", "reward", "reference", "old", "update")
# After these the weights are suspect or the disk is full, and a save could only hide the last good checkpoint.
_DO_NOT_SAVE_AFTER = ("non-finite", "save-failed")


class _AnnouncingStopwatch(Stopwatch):
    def __init__(self, world: World, step: int, synchronize: Callable[[], None]) -> None:
        super().__init__(synchronize, _PHASES)
        self._world, self._step = world, step

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._world.announce(f"{name} of step {self._step}")
        with super().phase(name):
            yield


@dataclass
class Trainer:
    """A step is one pass of the schedule: a rollout, or a further use of one, and all the updates made on it."""

    settings: Settings
    progress: Progress
    steps_an_epoch: int
    learning_rate: Callable[[int], float]
    source: RolloutSource
    learner: Learner
    validator: Validator
    samplers: Samplers
    saver: Saver
    journal: Journal
    watch: Watch
    console: Console
    stop: StopRequest
    exact: bool  # whether sampler and learner both compute in fp32
    workers_peak_gb: Callable[[], float]
    groups: list[Group] = field(default_factory=list)
    _is_sampler_checked: bool = False
    _updates_of_failed_step: int = 0

    @property
    def world(self) -> World:
        return self.learner.engine.world

    def train(self, findings: FindingsLog) -> None:
        settings, folder, progress = self.settings, self.saver.folder, self.progress
        if self.world.is_main and not (settings.val_only and folder.status()):
            folder.begin(settings, progress.step, progress.validated_step == progress.step)
            findings.start(folder.findings, lambda: progress.step)
        with closing(self.journal):
            if settings.val_only:
                self._evaluate()
                return
            self.console.before_abandoning = lambda: self.saver.report_lost_steps(progress.step)
            try:
                self._loop_and_save()
            except (Interrupted, Exception):
                self.saver.report_lost_steps(progress.step)
                raise
            if not settings.debug_rollout:
                self.saver.final_model(self.progress)

    def _loop_and_save(self) -> None:
        try:
            self._loop()
        except (Interrupted, Exception) as cause:
            harmless = not isinstance(cause, Failure) or cause.findings[0].code not in _DO_NOT_SAVE_AFTER
            # The stop is held while an update may be half applied.
            can_save = not self.stop.is_held and self.world.raised_together(cause)
            if harmless and can_save and not self.settings.debug_rollout:
                self.saver.announce_last_save(self.progress.step, self._updates_of_failed_step)
                self._save()
            raise

    def _loop(self) -> None:
        settings, progress = self.settings, self.progress
        if progress.step == 0 and settings.eval_on_start:
            self._evaluate()
        elif progress.step:
            self._after_step()  # the run may have been stopped in the middle of it
        with (
            self.console.counting(settings.run_name or "Training", progress.total_steps, progress.step) as advance,
            keeping_freed_memory(self.learner.policy, self.learner.engine.is_sharded) as settle_memory,
        ):
            while progress.step < progress.total_steps:
                self.world.together(self.stop.check)
                metrics, updates = self._take_step()
                self.journal.step(metrics, self.groups)
                advance(rewards_summary(metrics))
                progress.skips_in_a_row = self.watch.observe(metrics, updates, progress.skips_in_a_row)
                self._after_step()
                if progress.step < progress.total_steps:
                    settle_memory()

    def _after_step(self) -> None:
        """Validate, save and export as due. Whatever is done already is not done again."""
        settings, progress = self.settings, self.progress
        is_last = progress.step == progress.total_steps
        if progress.validated_step != progress.step and (
            is_last or self._is_due(settings.eval_strategy, settings.eval_steps)
        ):
            self._evaluate()
        is_best = settings.keep_best_checkpoint and progress.best_step == progress.step
        # Saving suspect weights could prune the last good checkpoint.
        is_due = self._is_due(settings.save_strategy, settings.save_steps) and not progress.skips_in_a_row
        if is_best or is_due or (is_last and settings.save_strategy != "no"):
            self._save()
        elif not progress.skips_in_a_row and self.saver.is_due_by_clock():
            self._save(is_timed=True)
        if settings.hf_interval > 0 and (is_last or progress.step % settings.hf_interval == 0):
            self.saver.export(progress.step)

    def _take_step(self) -> tuple[Metrics, list[Update]]:
        settings, progress, learner = self.settings, self.progress, self.learner
        clock = _AnnouncingStopwatch(self.world, progress.step + 1, lambda: synchronize(learner.policy.device))
        metrics: Metrics = {}
        updates: list[Update] = []
        rounds = 0
        with naming_out_of_memory(lambda: clock.current):
            if not self._is_mid_rollout() or not self.groups:
                with ExitStack() as ready:
                    with clock.phase("sync"):
                        ready.enter_context(self.samplers.ready(progress.step))
                    rollout = self.source.collect(progress.step, progress.rounds, clock)
                self.groups, progress.rollout_metrics, rounds = rollout.groups, rollout.metrics, rollout.rounds
                if not settings.debug_rollout:
                    progress.rollout_metrics |= weigh_rollout(learner, self.groups, settings, clock)
            if not settings.debug_rollout:
                rate = self.learning_rate(progress.step)
                with clock.phase("update"):
                    metrics, updates = update_on_rollout(
                        learner,
                        self.groups,
                        settings,
                        rate,
                        self.stop,
                        self._check_sampler,
                        self._after_failed_pass,
                    )
                metrics |= {"learning_rate": rate, **gap_metrics(self.groups)}
        progress.step, progress.rounds = progress.step + 1, progress.rounds + rounds
        metrics = {
            "step": progress.step,
            "epoch": progress.step / self.steps_an_epoch,
            **metrics,
            **progress.rollout_metrics,
        }
        self._steer_kl(metrics)
        self.stop.release()
        if not self._is_mid_rollout():
            learner.end_rollout()
        peaks = self.world.gather(peak_memory(learner.policy.device, self.workers_peak_gb()))
        return metrics | clock.metrics() | {name: max(one[name] for one in peaks) for name in peaks[0]}, updates

    def _after_failed_pass(self, updates: int) -> None:
        self._updates_of_failed_step = updates
        self.stop.release()

    def _check_sampler(self) -> None:
        """On the first rollout that this process samples."""
        if not self._is_sampler_checked and not self._is_mid_rollout():
            self._is_sampler_checked, limit = True, gap_limit(self.settings, self.exact)
            self.world.together(lambda: require_agreement(self.groups, limit, self.settings))

    def _steer_kl(self, metrics: Metrics) -> None:
        settings, learner = self.settings, self.learner
        if "kl" not in metrics:
            return
        if settings.kl_type == "adaptive":
            metrics["beta"] = learner.beta
            # KL in the reward is measured once a rollout.
            if not metrics["update_skipped"] and not (settings.kl_in_reward and self._is_mid_rollout()):
                count = len(completions_of(self.groups))
                learner.beta = adapted_coefficient(
                    learner.beta, metrics["kl"], settings.kl_target, count, settings.kl_horizon
                )
            self.progress.beta = learner.beta
        if settings.sync_ref_model and self.progress.step % settings.ref_model_sync_steps == 0:
            learner.move_reference(settings.ref_model_mixup_alpha)

    def _evaluate(self) -> None:
        progress = self.progress
        if len(self.validator.rows):
            self.world.announce(f"validation after step {progress.step}")
            with naming_out_of_memory(lambda: "validation"), self.samplers.ready(progress.step):
                metrics, groups = self.validator.evaluate(progress.step)
            progress.validated_step = progress.step
            self.journal.held_out(metrics, groups)
            if progress.step and (progress.best_reward is None or metrics["reward"] > progress.best_reward):
                progress.best_step, progress.best_reward = progress.step, metrics["reward"]

    def _save(self, is_timed: bool = False) -> None:
        if not self.settings.debug_rollout:
            self.saver.checkpoint(self.progress, self.groups if self._is_mid_rollout() else [], is_timed)

    def _is_mid_rollout(self) -> bool:
        return self.progress.step % self.settings.num_iterations != 0

    def _is_due(self, strategy: str, steps: int | None) -> bool:
        interval = {"steps": steps, "epoch": self.steps_an_epoch, "no": None}[strategy]
        return interval is not None and self.progress.step % interval == 0
