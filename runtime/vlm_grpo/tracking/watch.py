"""Signs, while a run goes on, that it is not learning."""

from collections import deque
from collections.abc import Callable

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import Finding, RunError
from vlm_grpo.learner.optimizer import Update
from vlm_grpo.tracking.metrics import Metrics

_WINDOW = 10
# Mean gaps between the sampler's and the learner's log-probs that rounding does not explain.
_GAP_LIMIT_FP32 = 1e-3
_GAP_LIMIT_BF16 = 0.1
_GAP_FIX = "Compare with --share_prompt false and --bf16 false."
_SAVED_GAP_FIX = "Use the model and temperature that saved the rollouts, or set --rollout_is_threshold."


class Watch:
    def __init__(self, report: Callable[[Finding], None], settings: Settings, exact: bool) -> None:
        self._report = report
        self._max_skips = settings.max_nonfinite_steps
        self._compares_groups = settings.num_generations > 1
        self._replays = settings.debug_train
        self._gap_limit = _GAP_LIMIT_FP32 if exact else _GAP_LIMIT_BF16
        self._recent: deque[Metrics] = deque(maxlen=_WINDOW)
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
        self._recent.append(metrics)
        # After its first step, a run on saved rollouts has left the weights that sampled them.
        if metrics.get("sampler_gap", 0) > self._gap_limit and not (self._replays and metrics["step"] > 1):
            message = f"Sampler and learner differ by {metrics['sampler_gap']:.2g} in log-probability."
            self._warn_once("sampler-gap", message, _SAVED_GAP_FIX if self._replays else _GAP_FIX)
        if metrics["reward_timeouts"] or metrics["reward_errors"]:
            message = "A reward timed out or failed on a reply. reward_timeouts and reward_errors count these."
            self._warn_once("reward-unscored", message, "If they are many, raise --reward_timeout.")
        if metrics.get("rollout_is/masked_fraction", 0) > 0.5:
            message = "Importance sampling rejects most tokens, so little is learned."
            self._warn_once("sampler-gap", message, "Widen the bounds, or use --rollout_is_level token.")
        if len(self._recent) < _WINDOW:
            return
        if all(self._is_flat(row) for row in self._recent):
            message = f"For {_WINDOW} steps no reply had an advantage over another, so nothing was learned."
            fix = "Read rollouts/: the task is too hard or too easy, or the reward does not fit the replies."
            self._warn_once("no-signal", message, fix)

    def _observe_skip(self, metrics: Metrics, update: Update, in_a_row: int) -> None:
        step, cause = int(metrics["step"]), _cause(metrics, update)
        if in_a_row >= self._max_skips:
            first = step - (in_a_row - 1) // int(metrics["updates"])
            raise RunError(
                "non-finite",
                f"Every update since step {first} was skipped: {cause}. The replies are in rollouts/.",
                "Resume from an earlier checkpoint with a lower --learning_rate, or try --bf16 false.",
            )
        message = f"An update of step {step} was skipped: {cause}."
        self._report(Finding("warning", "update-skipped", message, "If it repeats, lower --learning_rate."))

    def _is_flat(self, metrics: Metrics) -> bool:
        """A group of one has no spread to show, so there the advantages tell."""
        return metrics.get("advantage_abs") == 0 or (
            metrics["frac_reward_zero_std"] == 1 and self._compares_groups
        )

    def _warn_once(self, code: str, message: str, fix: str) -> None:
        if code not in self._warned:
            self._warned.add(code)
            self._report(Finding("warning", code, message, fix))


def _cause(metrics: Metrics, update: Update) -> str:
    def broken(name: str) -> bool:
        return not abs(metrics.get(name, 0.0)) < float("inf")

    if broken("sampler_gap") or (broken("loss") and not broken("kl")):
        return "the policy's log-probabilities are not finite"
    if broken("kl"):
        return "the KL to the reference is not finite"
    if update.non_finite:
        return f"the gradient of {len(update.non_finite)} weights is not finite, such as {update.non_finite[-1]}"
    return "the gradient's norm overflows"
