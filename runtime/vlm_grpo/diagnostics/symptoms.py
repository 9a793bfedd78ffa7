"""Signs of trouble in a run's metrics. The trainer looks for them as it goes, and `diagnose` afterwards."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from vlm_grpo.diagnostics.dead_steps import DEAD_CODES, dead_run_finding
from vlm_grpo.diagnostics.gains import FEWEST_STEPS, Gains
from vlm_grpo.diagnostics.history import WINDOW, Row, column, latest, steps_covered
from vlm_grpo.diagnostics.trends import trend_of
from vlm_grpo.findings import Finding
from vlm_grpo.rewards.task_reward import is_named_for_shape

RUINOUS_KL = 50.0
CODES = (
    *("sampler-gap", "reward-unscored", *DEAD_CODES, "kl-exploding", "replies-truncated", "format-only"),
    *("reward-collapsed", "host-memory-grows", "rewards-disagree", "task-reward-constant"),
)
# Mean gaps between the sampler's and the learner's log-probs that rounding does not explain.
_GAP_LIMIT_FP32 = 1e-3
_GAP_LIMIT_BF16 = 0.1
_GAP_FIXES = {
    "builtin": "Compare with --share_prompt false and --bf16 false.",
    "saved": "Use the model and temperature that saved the rollouts, or set --rollout_is_threshold.",
    "vllm": "The likely cause is stale weights or caches in the engine: see that each update reaches it and "
    "clears its prefix and encoder cache. If the first step has the gap too, compare temperature and top_p.",
}
_KL_LIMIT = 2.0
_SHORT_REPLY = 32  # tokens: a bare answer, which a limit may be meant to cut


@dataclass(frozen=True)
class Setup:
    """What the metrics do not say of a run. The defaults suit another trainer's log."""

    sampler: str = "vllm"
    exact: bool = False  # it computes in fp32
    has_groups: bool = True

    @classmethod
    def of(cls, rollout: str | None, replays: bool, num_generations: int, exact: bool) -> "Setup":
        sampler = "saved" if replays else "vllm" if rollout in ("vllm", "vllm_server") else "builtin"
        return cls(sampler, exact, num_generations > 1)


def in_step(row: Row, setup: Setup) -> Iterator[Finding]:
    """What one step can show."""
    # After its first step, a run on saved rollouts has left the weights that sampled them.
    limit = _GAP_LIMIT_FP32 if setup.exact else _GAP_LIMIT_BF16
    if row.get("sampler_gap", 0) > limit and not (setup.sampler == "saved" and row["step"] > 1):
        message = f"Sampler and learner differ by {row['sampler_gap']:.2g} in log-probability"
        yield Finding("warning", "sampler-gap", f"{message} at step {row['step']}.", _GAP_FIXES[setup.sampler])
    if row.get("reward_timeouts") or row.get("reward_errors"):
        message = "A reward timed out or failed on a reply. reward_timeouts and reward_errors count these."
        yield Finding("warning", "reward-unscored", message, "If they are many, raise --reward_timeout.")
    elif unscored := row.get("reward_unscored"):
        message = (
            f"Every reward returned None for {unscored:.0f} replies of step {row['step']}, which teach nothing. "
            "The mean reward leaves them out, and is logged as 0 in a step that has no others."
        )
        yield Finding("warning", "reward-unscored", message, "To count such a reply as wrong, return 0.")
    if row.get("rollout_is/masked_fraction", 0) > 0.5:
        message = "Importance sampling rejects most tokens, so little is learned."
        yield Finding("warning", "sampler-gap", message, "Widen the bounds, or use --rollout_is_level token.")


def in_last_steps(rows: Sequence[Row], setup: Setup, dead_from_start: int = WINDOW) -> Iterator[Finding]:
    if (kl := latest_kl(rows)) > _KL_LIMIT and not _explains_kl(rows, kl):
        message = f"The KL to the reference is {kl:.3g} a token: the model is far from where it began."
        yield Finding(
            "warning", "kl-exploding", message, "Read the replies. Lower the learning rate, or raise beta."
        )
    if dead := dead_run_finding(rows, setup.has_groups, dead_from_start):
        yield dead
    recent = latest(rows, WINDOW, fewest_rows=2)
    cut, lengths = column(recent, "truncated_share"), column(recent, "completion_length")
    if cut and lengths and fmean(cut) > 0.5 and fmean(lengths) >= _SHORT_REPLY:
        message = f"{fmean(cut):.0%} of the latest replies were cut at the length limit."
        fix = "Raise max_completion_length, unless the replies repeat themselves."
        yield Finding("warning", "replies-truncated", message, fix)


def in_whole_run(rows: Sequence[Row], gains: Gains) -> Iterator[Finding]:
    if steps_covered(rows) < FEWEST_STEPS:
        return
    if fall := gains.collapse:
        fix = (
            f"Read the replies, then resume from around step {fall.step} with a lower learning rate or more beta."
        )
        yield Finding("warning", "reward-collapsed", f"{fall}.", fix)
    if {1, -1} <= {trend.direction for trend in gains.task}:
        moved = "; ".join(str(trend) for trend in gains.task if trend.direction)
        fix = "Read the replies: one reward may be won at the other's cost. Mend it, or change reward_weights."
        yield Finding("warning", "rewards-disagree", f"The task's rewards move apart: {moved}.", fix)
    if gains.is_format_only:
        yield _format_only(gains)
    yield from _constant_task_rewards(rows, gains)
    memory = column(rows, "memory/host_peak_gb")
    marks = [memory[len(memory) * fifth // 5 - 1] for fifth in range(1, 6)] if len(memory) >= 5 else []
    if marks and marks[-1] - marks[0] > 4 and all(later > 1.03 * earlier for earlier, later in pairwise(marks)):
        message = (
            f"The host's memory keeps growing: {marks[0]:.0f} GB after the first steps, {marks[-1]:.0f} GB now."
        )
        fix = "Look for a cache or a list that grows, in reward code too, and save checkpoints often."
        yield Finding("warning", "host-memory-grows", message, fix)


def latest_kl(rows: Sequence[Row]) -> float:
    """The median of five steps, or 0 if they are not all known."""
    recent = latest(rows, 5, fewest_rows=3)
    return median(values) if 0 < len(values := column(recent, "kl")) == len(recent) else 0.0


def _explains_kl(rows: Sequence[Row], kl: float) -> bool:
    """Learning a bare answer changes every token of the reply, so there a large KL is the price of the gain."""
    is_short = rows[-1].get("completion_length", math.inf) < _SHORT_REPLY
    reward = trend_of(rows, "reward") if is_short and kl < RUINOUS_KL else None
    return reward is not None and reward.direction > 0


def _constant_task_rewards(rows: Sequence[Row], gains: Gains) -> Iterator[Finding]:
    """Where it is the only reward, the groups' spread says whether there is anything to learn from."""
    has_others = len(gains.task) + len(gains.shape) + len(gains.penalties) > 1
    for trend in gains.task if has_others else ():
        if len(set(column(rows, trend.name))) == 1:
            causes = {
                0.0: "no reply has ever earned it",
                1.0: "all replies are right or its grader passes any",
            }
            cause = causes.get(trend.end, "its grader probably returns a constant")
            message = (
                f"{trend.name} is exactly {trend.end:.3g} at every step, so {cause}, and only the other rewards "
                "drive the gradient."
            )
            fix = "See that it scores a right reply above a wrong one on your labels: `vlm-grpo check --rehearse`."
            yield Finding("warning", "task-reward-constant", message, fix)


def _format_only(gains: Gains) -> Finding:
    shape = max(gains.improved_beside_task or gains.shape, key=lambda trend: trend.end)
    if not gains.task:
        message = f"Every reward is for the shape of a reply, and {shape}."
        return Finding("warning", "format-only", message, "Add a reward for the right answer.")
    task = max(gains.task, key=lambda trend: (trend.direction < 0, trend.direction))
    rest = ", which the readable replies account for" if task.direction > 0 else ""
    is_format = shape.name == "parse_rate" or is_named_for_shape(shape.name)
    what = "Only the format is being learned" if is_format else "Only a reward other than the task's is improving"
    fix = "Read the replies beside their images. Check the labels and box frame: `vlm-grpo check --rehearse`."
    return Finding("warning", "format-only", f"{what}: {shape}; {task}{rest}.", fix)
