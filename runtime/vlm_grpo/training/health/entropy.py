"""Entropy collapse: the policy has stopped exploring before it solved its task."""

from collections.abc import Sequence
from statistics import fmean, median

from vlm_grpo.core.findings import Finding
from vlm_grpo.training.health.gains import FEWEST_STEPS, SOLVED, Gains
from vlm_grpo.training.health.history import Row, column, steps_covered, table
from vlm_grpo.training.health.trends import FEWEST_POINTS, fresh_rollouts, trend_of

_LOW_ENTROPY = 0.1  # nats per token
_SHARE_LEFT = 0.2  # of the entropy at the start
_WINDOW = 3  # logged steps; their median ignores a single outlier
_MARGIN = 2  # standard errors


def entropy_finding(rows: Sequence[Row], gains: Gains) -> Finding | None:
    """A warning if the entropy has fallen and stayed low, while the task's reward is stuck below full marks."""
    steps, values = table(rows, ["step", "entropy"]).T.tolist()
    if len(values) < _WINDOW + FEWEST_POINTS or not gains.task:
        return None
    start = median(values[:_WINDOW])
    limit, first_low = min(_LOW_ENTROPY, _SHARE_LEFT * start), len(values)
    while first_low >= _WINDOW and median(values[first_low - _WINDOW : first_low]) < limit:
        first_low -= 1
    if first_low == len(values):
        return None
    since = [row for row in rows if row["step"] >= steps[first_low]]
    if steps_covered(since) < FEWEST_STEPS or not all(_is_stuck(rows, since, one.name) for one in gains.task):
        return None
    name = gains.task[0].name
    message = (
        f"The entropy collapsed from {start:.2g} to {median(values[-_WINDOW:]):.2g} nats per token, so the model "
        f"has almost stopped exploring. Since step {steps[first_low]:.0f}, {name} has averaged "
        f"{fmean(column(since, name)):.2g}, with no gain."
    )
    fix = (
        "If a better score is possible, train again with a lower learning rate, or with an entropy bonus "
        "(--entropy_coef 0.01). You can also try --top_entropy_quantile 0.2, or --epsilon_high 0.28 if each "
        "rollout is used for several updates."
    )
    return Finding("warning", "entropy-collapsed", message, fix)


def _is_stuck(rows: Sequence[Row], since: Sequence[Row], name: str) -> bool:
    """Whether the reward is neither rising nor at full marks. A solved task has a low entropy too."""
    if not (trend := trend_of(fresh_rollouts(since), name)):
        return False
    values = column(rows, name)
    # A reward whose full score is not 1 shows it by reaching its highest value at every step.
    is_at_maximum = min(values[-FEWEST_POINTS:]) == max(values) > values[0]
    may_be_solved = is_at_maximum or trend.end + _MARGIN * trend.error >= SOLVED
    may_be_rising = trend.end - trend.start > _MARGIN * trend.error
    return not (may_be_solved or may_be_rising)
