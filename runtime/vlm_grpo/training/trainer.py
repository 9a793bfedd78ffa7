"""The training loop: sample, score, compute advantages, update, log, save."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from vlm_grpo.algorithms.kl import adapted_coefficient
from vlm_grpo.config.components import LoopConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Failure
from vlm_grpo.core.interrupts import Interrupted, StopRequest
from vlm_grpo.core.stopwatch import Metrics, Stopwatch
from vlm_grpo.distributed.optimizer import Update
from vlm_grpo.distributed.world import World
from vlm_grpo.generation.choice import Samplers
from vlm_grpo.models.device import peak_memory, reporting_out_of_memory, synchronize
from vlm_grpo.models.group import Group, completions_of
from vlm_grpo.rollout.metrics import step_summary
from vlm_grpo.rollout.skipping import SkipTable
from vlm_grpo.rollout.sources import Rollout, RolloutSource
from vlm_grpo.training.checkpoints.manifest import Progress
from vlm_grpo.training.checkpoints.saver import Saver
from vlm_grpo.training.health.monitor import HealthMonitor
from vlm_grpo.training.learner.advantages import gap_metrics
from vlm_grpo.training.learner.learner import Learner
from vlm_grpo.training.learner.sampler_check import gap_limit, require_agreement
from vlm_grpo.training.learner.step import prepare_rollout, update_on_rollout
from vlm_grpo.training.tracking.findings_log import FindingsLog
from vlm_grpo.training.tracking.metrics_logger import MetricsLogger
from vlm_grpo.training.tracking.rollout_log import RolloutLog
from vlm_grpo.training.validation import Validator

_PHASES = ("sync", "data", "sample", "reward", "reference", "old", "update")
# After these failures the weights may be corrupt or the disk is full. A new checkpoint could only displace the
# last good one.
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


@dataclass(kw_only=True)
class Trainer:
    """Runs the training steps.

    A step samples a rollout, or reuses the previous one, and makes all the updates on it. The learning-rate
    schedule advances once per step.
    """

    config: LoopConfig
    progress: Progress
    steps_per_epoch: int
    learning_rate: Callable[[int], float]
    source: RolloutSource
    learner: Learner
    validator: Validator
    samplers: Samplers
    saver: Saver
    logger: MetricsLogger
    rollout_log: RolloutLog
    health: HealthMonitor
    console: Console
    stop: StopRequest
    exact: bool  # whether sampler and learner both compute in fp32
    workers_peak_gb: Callable[[], float]
    # A context manager for the loop. It yields a function that the loop calls between steps.
    memory_tuning: Callable[[], AbstractContextManager[Callable[[], None]]]
    groups: list[Group] = field(default_factory=list)
    _is_sampler_checked: bool = False
    _updates_of_failed_step: int = 0

    @property
    def world(self) -> World:
        return self.learner.engine.world

    def train(self, findings: FindingsLog) -> None:
        config, folder, progress = self.config, self.saver.folder, self.progress
        if self.world.is_main and not (config.val_only and folder.status()):
            self.saver.begin(progress)
            findings.start(folder.findings, lambda: progress.step)
        with closing(self.logger), closing(self.rollout_log), closing(self.saver):
            if config.val_only:
                self._evaluate()
                return
            self.console.before_abandoning = lambda: self.saver.report_lost_steps(progress.step)
            try:
                self._loop_and_save()
            except (Interrupted, Exception):
                self.saver.report_lost_steps(progress.step)
                raise
            if not config.debug_rollout:
                self.saver.final_model(self.progress)

    def _loop_and_save(self) -> None:
        try:
            self._loop()
        except (Interrupted, Exception) as cause:
            is_safe_to_save = not isinstance(cause, Failure) or cause.findings[0].code not in _DO_NOT_SAVE_AFTER
            # While the stop request is held, an update may be only partly applied.
            can_save = not self.stop.is_held and self.world.raised_on_all_ranks(cause)
            if is_safe_to_save and can_save and not self.config.debug_rollout:
                self.saver.announce_last_save(self.progress.step, self._updates_of_failed_step)
                self._save()
            if can_save:
                self.saver.finish()
            raise

    def _loop(self) -> None:
        config, progress = self.config, self.progress
        if progress.step == 0 and config.eval_on_start:
            self._evaluate()
        elif progress.step:
            self._after_step()  # the run may have stopped before it finished validating or saving this step
        with (
            self.console.counting(config.run_name or "Training", progress.total_steps, progress.step) as advance,
            self.memory_tuning() as between_steps,
        ):
            while progress.step < progress.total_steps:
                self.world.run_and_gather(self.stop.check)
                metrics, updates = self._take_step()
                self.logger.step(metrics, self.groups, self.learner.owners)
                self.rollout_log.step(metrics, self.groups)
                advance(step_summary(metrics))
                progress.skips_in_a_row = self.health.observe(metrics, updates, progress.skips_in_a_row)
                self._after_step()
                if progress.step < progress.total_steps:
                    between_steps()
        self.rollout_log.finish()
        self.saver.finish()

    def _after_step(self) -> None:
        """Validate, save and export if they are due. Work that is already done for this step is not repeated."""
        config, progress = self.config, self.progress
        is_last = progress.step == progress.total_steps
        self.saver.poll()
        if progress.validated_step != progress.step and (
            is_last or self._is_due(config.eval_strategy, config.eval_steps)
        ):
            self._evaluate()
        is_best = config.keep_best_checkpoint and progress.best_step == progress.step
        # After a skipped update the weights may be corrupt, and a save could prune the last good checkpoint.
        is_due = self._is_due(config.save_strategy, config.save_steps) and not progress.skips_in_a_row
        if is_best or is_due or (is_last and config.save_strategy != "no"):
            self._save()
        elif not progress.skips_in_a_row and self.saver.is_due_by_clock():
            self._save(is_timed=True)
        if config.hf_interval > 0 and (is_last or progress.step % config.hf_interval == 0):
            self.saver.export(progress.step)

    def _take_step(self) -> tuple[Metrics, list[Update]]:
        config, progress, learner = self.config, self.progress, self.learner
        clock = _AnnouncingStopwatch(self.world, progress.step + 1, lambda: synchronize(learner.policy.device))
        metrics: Metrics = {}
        updates: list[Update] = []
        rounds, skip_table = 0, None
        with reporting_out_of_memory(lambda: clock.current):
            if not self._is_mid_rollout() or not self.groups:
                rollout = self._collect(clock)
                self.groups, progress.rollout_metrics = rollout.groups, rollout.metrics
                rounds, skip_table = rollout.rounds, rollout.skip_table
                if not config.debug_rollout:
                    progress.rollout_metrics |= prepare_rollout(learner, self.groups, clock)
            if not config.debug_rollout:
                rate = self.learning_rate(progress.step)
                with clock.phase("update"):
                    metrics, updates = update_on_rollout(
                        learner,
                        self.groups,
                        rate,
                        self.stop,
                        self._check_sampler,
                        self._after_failed_pass,
                    )
                metrics |= {
                    "learning_rate": rate,
                    **({} if config.supervised else gap_metrics(self.groups, learner.owners)),
                }
        progress.step, progress.rounds = progress.step + 1, progress.rounds + rounds
        progress.skip_table = vars(skip_table) if skip_table else progress.skip_table
        metrics = {
            "step": progress.step,
            "epoch": progress.step / self.steps_per_epoch,
            **metrics,
            **progress.rollout_metrics,
        }
        self._adapt_kl(metrics)
        self.stop.release()
        if not self._is_mid_rollout():
            learner.end_rollout()
        return metrics | self._resource_metrics(clock), updates

    def _collect(self, clock: Stopwatch) -> Rollout:
        progress = self.progress
        with ExitStack() as ready:
            if not self.config.supervised:
                with clock.phase("sync"):
                    ready.enter_context(self.samplers.ready(progress.step))
            return self.source.collect(progress.step, progress.rounds, SkipTable(**progress.skip_table), clock)

    def _resource_metrics(self, clock: Stopwatch) -> Metrics:
        own = peak_memory(self.learner.policy.device, self.workers_peak_gb())
        metrics = clock.metrics() | dict(zip(own, self.world.reduce(list(own.values()), "max"), strict=True))
        tokens, capacity = self.learner.owners.sums(
            clock.counts["decoded_tokens"], clock.counts["decode_capacity"]
        )
        if capacity:
            metrics["decode_occupancy"] = tokens / capacity
        return metrics

    def _after_failed_pass(self, updates: int) -> None:
        self._updates_of_failed_step = updates
        self.stop.release()

    def _check_sampler(self) -> None:
        """Compare the sampler's and the learner's log-probs, on the first rollout that this process samples."""
        if not (self._is_sampler_checked or self._is_mid_rollout() or self.config.supervised):
            self._is_sampler_checked, limit = True, gap_limit(self.config.sampler_check, self.exact)
            check, owners = self.config.sampler_check, self.learner.owners
            # A resumed run may start with queued groups, which earlier weights sampled.
            step = self.progress.step if self.config.max_staleness else 0
            fresh = [
                group for group in self.groups if all(one.policy_version >= step for one in group.completions)
            ]
            self.world.run_and_gather(lambda: require_agreement(fresh, limit, check, owners))

    def _adapt_kl(self, metrics: Metrics) -> None:
        config, learner = self.config, self.learner
        if "kl" not in metrics:
            return
        if config.kl_type == "adaptive":
            metrics["beta"] = learner.beta
            # KL in the reward is measured once per rollout.
            if not metrics["update_skipped"] and not (config.kl_in_reward and self._is_mid_rollout()):
                count = len(completions_of(self.groups))
                learner.beta = adapted_coefficient(
                    learner.beta, metrics["kl"], config.kl_target, count, config.kl_horizon
                )
            self.progress.beta = learner.beta
        if config.sync_ref_model and self.progress.step % config.ref_model_sync_steps == 0:
            learner.move_reference(config.ref_model_mixup_alpha)

    def _evaluate(self) -> None:
        progress = self.progress
        if len(self.validator.rows):
            self.world.announce(f"validation after step {progress.step}")
            with reporting_out_of_memory(lambda: "validation"), self.samplers.ready(progress.step):
                metrics, groups = self.validator.evaluate(progress.step)
            progress.validated_step = progress.step
            self.logger.held_out(metrics, groups)
            if progress.step and (progress.best_reward is None or metrics["reward"] > progress.best_reward):
                progress.best_step, progress.best_reward = progress.step, metrics["reward"]

    def _save(self, is_timed: bool = False) -> None:
        if not self.config.debug_rollout:
            unfinished, backlog = (
                self.groups if self._is_mid_rollout() else [],
                self.source.backlog(self.progress.rounds),
            )
            self.saver.checkpoint(self.progress, unfinished, backlog, is_timed)

    def _is_mid_rollout(self) -> bool:
        return self.progress.step % self.config.num_iterations != 0

    def _is_due(self, strategy: str, steps: int | None) -> bool:
        interval = {"steps": steps, "epoch": self.steps_per_epoch, "no": None}[strategy]
        return interval is not None and self.progress.step % interval == 0
