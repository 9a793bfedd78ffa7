"""Watching a run in progress for signs that it is not learning."""

from collections.abc import Callable

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, RunError
from vlm_grpo.core.stopwatch import Metrics
from vlm_grpo.distributed.optimizer import Update
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.training.health import symptoms
from vlm_grpo.training.health.gains import FEWEST_STEPS, Gains


class HealthMonitor:
    def __init__(self, report: Callable[[Finding], None], settings: Settings, exact: bool) -> None:
        self._report = report
        self._max_skips = settings.max_nonfinite_steps
        self._setup = symptoms.Setup.of(settings.rollout, settings.debug_train, settings.num_generations, exact)
        self._rule = TaskRule.of(settings.reward_funcs, settings.reward_weights, settings.task_reward)
        self._rows: list[Metrics] = []
        self._next_review = FEWEST_STEPS
        self._warned: set[str] = set()

    def observe(self, metrics: Metrics, updates: list[Update], skips_in_a_row: int) -> int:
        """Returns how many updates in a row have now been skipped."""
        for update in updates:
            skips_in_a_row = skips_in_a_row + 1 if update.skipped else 0
            if update.skipped:
                self._observe_skip(metrics, update, skips_in_a_row)
        self._observe_metrics(metrics)
        return skips_in_a_row

    def _observe_metrics(self, metrics: Metrics) -> None:
        rows = self._rows
        rows.append(metrics)
        findings = [*symptoms.in_step(metrics, self._setup), *symptoms.in_last_steps(rows, self._setup)]
        if len(rows) >= self._next_review:
            # Reviews become less frequent, because each one reads all the steps so far.
            self._next_review += max(4, len(rows) // 20)
            findings += symptoms.in_whole_run(rows, Gains.of(rows, self._rule))
        for finding in findings:
            if finding.code not in self._warned:
                self._warned.add(finding.code)
                self._report(finding)

    def _observe_skip(self, metrics: Metrics, update: Update, in_a_row: int) -> None:
        step, cause = int(metrics["step"]), _cause(metrics, update)
        if in_a_row >= self._max_skips:
            first = step - (in_a_row - 1) // int(metrics["updates"])
            replies = " The replies are in rollouts/." if "reward" in metrics else ""  # a cold start saves none
            raise RunError(
                "non-finite",
                f"Every update since step {first} was skipped: {cause}.{replies}",
                "Resume from an earlier checkpoint with a lower --learning_rate, or try --bf16 false.",
            )
        message = f"An update of step {step} was skipped: {cause}."
        self._report(Finding("warning", "update-skipped", message, "If it repeats, lower --learning_rate."))


def _cause(metrics: Metrics, update: Update) -> str:
    def broken(name: str) -> bool:
        return not abs(metrics.get(name, 0.0)) < float("inf")

    if broken("sampler_gap") or (broken("loss") and not broken("kl")):
        return "the policy's log-probabilities are not finite"
    if broken("kl"):
        return "the KL to the reference is not finite"
    if update.non_finite:
        return f"the gradient is not finite for {len(update.non_finite)} weights, such as {update.non_finite[-1]}"
    return "the gradient's norm overflows"
