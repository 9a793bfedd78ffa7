"""Signs, while a run goes on, that it is not learning."""

from collections import deque
from collections.abc import Callable

from vlm_grpo.findings import Finding, RunError
from vlm_grpo.learner.optimizer import Update
from vlm_grpo.tracking.metrics import Metrics

_WINDOW = 10
# Mean gaps between the sampler's and the learner's log-probs that rounding does not explain.
GAP_LIMIT_FP32 = 1e-3
GAP_LIMIT_BF16 = 0.1


class Watch:
    def __init__(self, report: Callable[[Finding], None], max_skips: int, gap_limit: float) -> None:
        self._report = report
        self._max_skips = max_skips
        self._gap_limit = gap_limit
        self._recent: deque[Metrics] = deque(maxlen=_WINDOW)
        self._warned: set[str] = set()
        self.skips_in_a_row = 0

    def observe(self, metrics: Metrics, update: Update) -> None:
        self._observe_update(metrics, update)
        self._recent.append(metrics)
        if metrics.get("sampler_gap", 0) > self._gap_limit:
            message = f"Sampler and learner differ by {metrics['sampler_gap']:.2g} in log-probability."
            self._warn_once("sampler-gap", message, "Compare with --share_prompt false and --bf16 false.")
        if metrics["reward_timeouts"] or metrics["reward_errors"]:
            message = "A reward timed out or failed on a reply. reward_timeouts and reward_errors count these."
            self._warn_once("reward-unscored", message, "If they are many, raise --reward_timeout.")
        if len(self._recent) < _WINDOW:
            return
        if all(row["frac_reward_zero_std"] == 1 for row in self._recent):
            message = f"For {_WINDOW} steps the replies of each group had equal rewards, so nothing was learned."
            fix = "Read rollouts/: the task is too hard or too easy, or the reward does not fit the replies."
            self._warn_once("no-signal", message, fix)

    def _observe_update(self, metrics: Metrics, update: Update) -> None:
        self.skips_in_a_row = self.skips_in_a_row + 1 if update.skipped else 0
        if not update.skipped:
            return
        step, cause = int(metrics["step"]), _cause(metrics, update)
        if self.skips_in_a_row >= self._max_skips:
            first = step - self.skips_in_a_row + 1
            raise RunError(
                "non-finite",
                f"Every update since step {first} was skipped: {cause}. The replies are in rollouts/.",
                "Resume from an earlier checkpoint with a lower --learning_rate, or try --bf16 false.",
            )
        message = f"Step {step} was skipped: {cause}."
        self._report(Finding("warning", "update-skipped", message, "If it repeats, lower --learning_rate."))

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
