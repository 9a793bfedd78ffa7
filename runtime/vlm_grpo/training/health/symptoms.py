"""Signs of trouble in a run's metrics. The trainer checks them during a run, and `diagnose` afterwards."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from vlm_grpo.core.findings import Finding
from vlm_grpo.rewards.task_reward import is_named_for_shape
from vlm_grpo.training.health.entropy import entropy_finding
from vlm_grpo.training.health.gains import FEWEST_STEPS, Gains
from vlm_grpo.training.health.history import WINDOW, Row, column, latest, steps_covered
from vlm_grpo.training.health.no_signal import NO_SIGNAL_CODES, WAYS_OUT_OF_ZERO_REWARD, no_signal_finding
from vlm_grpo.training.health.run_kind import RunKind
from vlm_grpo.training.health.trends import loss_trend, trend_of

RUINOUS_KL = 50.0
CODES = (
    *("sampler-gap", "reward-unscored", *NO_SIGNAL_CODES, "kl-exploding", "replies-truncated", "format-only"),
    *("reward-collapsed", "host-memory-grows", "rewards-disagree", "task-reward-constant", "entropy-collapsed"),
)
# Mean gaps between the sampler's and the learner's log-probs that rounding does not explain.
_GAP_LIMIT_FP32 = 1e-3
_GAP_LIMIT_BF16 = 0.1
_GAP_LIMIT_LAGGING = 0.3  # with stale replies, the gap includes what the policy has learned since
_GAP_FIXES = {
    "lagging": "The policy moves far while replies wait. Lower --max_staleness or --learning_rate.",
    "builtin": "Compare with --share_prompt false and --bf16 false.",
    "saved": "Use the model and temperature that saved the rollouts, or set --rollout_is_threshold.",
    "vllm": "The likely cause is stale weights or caches in vLLM. Check that each update reaches vLLM and "
    "clears its prefix and encoder cache. If the first step has the gap too, compare temperature and top_p.",
}
_KL_LIMIT = 2.0
_SHORT_REPLY = 32  # tokens; a shorter reply is a bare answer, which may be truncated on purpose


@dataclass(frozen=True)
class Setup:
    """Facts about a run that its metrics do not show. The defaults suit another trainer's log."""

    sampler: str = "vllm"
    exact: bool = False  # whether the sampler and the learner both compute in fp32
    has_groups: bool = True

    @classmethod
    def of(cls, rollout: str | None, replays: bool, num_generations: int, exact: bool) -> "Setup":
        sampler = "saved" if replays else "vllm" if rollout in ("vllm", "vllm_server") else "builtin"
        return cls(sampler, exact, num_generations > 1)


def in_step(row: Row, setup: Setup) -> Iterator[Finding]:
    """The symptoms that a single step can show."""
    # With saved rollouts a gap is expected after step 1, because the weights have changed since sampling.
    limit = _GAP_LIMIT_FP32 if setup.exact else _GAP_LIMIT_BF16
    sampler = "lagging" if row.get("staleness/max") else setup.sampler
    limit = _GAP_LIMIT_LAGGING if sampler == "lagging" else limit
    if row.get("sampler_gap", 0) > limit and not (setup.sampler == "saved" and row["step"] > 1):
        message = f"Sampler and learner differ by {row['sampler_gap']:.2g} in log-probability"
        yield Finding("warning", "sampler-gap", f"{message} at step {row['step']}.", _GAP_FIXES[sampler])
    if row.get("reward_timeouts") or row.get("reward_errors"):
        message = "A reward timed out or failed on a reply. reward_timeouts and reward_errors count these."
        yield Finding("warning", "reward-unscored", message, "If there are many, raise --reward_timeout.")
    elif unscored := row.get("reward_unscored"):
        message = (
            f"Every reward returned None for {unscored:.0f} replies of step {row['step']}, so those replies have "
            "no learning signal. The mean reward leaves them out, and is logged as 0 if a step has no scored "
            "replies."
        )
        yield Finding("warning", "reward-unscored", message, "To count such a reply as wrong, return 0.")
    if row.get("rollout_is/masked_fraction", 0) > 0.5:
        message = "Importance sampling rejects most tokens, so little is learned."
        yield Finding("warning", "sampler-gap", message, "Widen the bounds, or use --rollout_is_level token.")


def in_last_steps(rows: Sequence[Row], setup: Setup, no_signal_from_start: int = WINDOW) -> Iterator[Finding]:
    if (kl := latest_kl(rows)) > _KL_LIMIT and not _explains_kl(rows, kl):
        message = (
            f"The KL to the reference is {kl:.3g} per token, which is high: the model has moved far from its "
            "starting point."
        )
        yield Finding(
            "warning", "kl-exploding", message, "Read the replies. Lower the learning rate, or raise beta."
        )
    if finding := no_signal_finding(rows, setup.has_groups, no_signal_from_start):
        yield finding
    recent = latest(rows, WINDOW, fewest_rows=2)
    truncated, lengths = column(recent, "truncated_share"), column(recent, "completion_length")
    if truncated and lengths and fmean(truncated) > 0.5 and fmean(lengths) >= _SHORT_REPLY:
        message = f"{fmean(truncated):.0%} of the latest replies were cut at the length limit."
        fix = "Raise max_completion_length, unless the replies repeat themselves."
        yield Finding("warning", "replies-truncated", message, fix)


def in_whole_run(rows: Sequence[Row], gains: Gains) -> Iterator[Finding]:
    if steps_covered(rows) < FEWEST_STEPS:
        return
    if fall := gains.collapse:
        fix = (
            f"Read the replies, then resume from around step {fall.step} with a lower learning rate or a higher "
            "beta."
        )
        yield Finding("warning", "reward-collapsed", f"{fall}.", fix)
    if {1, -1} <= {trend.direction for trend in gains.task}:
        moved = "; ".join(str(trend) for trend in gains.task if trend.direction)
        fix = (
            "Read the replies: the model may gain one reward at the cost of another. "
            "Fix the rewards, or change reward_weights."
        )
        yield Finding(
            "warning", "rewards-disagree", f"The task rewards move in opposite directions: {moved}.", fix
        )
    if gains.is_format_only:
        yield _format_only(gains)
    yield from _constant_task_rewards(rows, gains)
    # A student takes on its teacher's entropy, however low that is.
    if not RunKind.of(rows).has_teacher and (finding := entropy_finding(rows, gains)):
        yield finding
    memory = column(rows, "memory/host_peak_gb")
    marks = [memory[len(memory) * fifth // 5 - 1] for fifth in range(1, 6)] if len(memory) >= 5 else []
    if marks and marks[-1] - marks[0] > 4 and all(later > 1.03 * earlier for earlier, later in pairwise(marks)):
        message = (
            f"The host's memory keeps growing: {marks[0]:.0f} GB after the first steps, {marks[-1]:.0f} GB now."
        )
        fix = "Look for a cache or a list that grows, including in your reward code. Save checkpoints often."
        yield Finding("warning", "host-memory-grows", message, fix)


def latest_kl(rows: Sequence[Row]) -> float:
    """The median KL of the last five steps, or 0 if any of those values is missing."""
    recent = latest(rows, 5, fewest_rows=3)
    return median(values) if 0 < len(values := column(recent, "kl")) == len(recent) else 0.0


def _explains_kl(rows: Sequence[Row], kl: float) -> bool:
    """Whether learning explains the KL. Learning a short answer changes every token, so its KL is large."""
    if kl >= RUINOUS_KL:
        return False
    kind = RunKind.of(rows)
    if kind.loss_name and (loss := loss_trend(rows, kind.loss_name)) and loss.direction < 0:
        return True
    if rows[-1].get("completion_length", math.inf) >= _SHORT_REPLY:
        return False
    reward = trend_of(rows, "reward")
    return kind.has_skipped_prompts or (reward is not None and reward.direction > 0)


def _constant_task_rewards(rows: Sequence[Row], gains: Gains) -> Iterator[Finding]:
    """A run with only one reward is skipped: the standard deviation in its groups shows if it has a signal."""
    has_others = len(gains.task) + len(gains.shape) + len(gains.penalties) > 1
    for trend in gains.task if has_others else ():
        if len(set(column(rows, trend.name))) == 1:
            causes = {
                0.0: "no reply has ever earned it",
                1.0: "all replies are right or its grader accepts every reply",
            }
            cause = causes.get(trend.end, "its grader probably returns a constant")
            message = (
                f"{trend.name} is exactly {trend.end:.3g} at every step, so {cause}, and only the other rewards "
                "drive the gradient."
            )
            fix = (
                "Run `vlm-grpo check --rehearse` to test that the reward scores a right reply above a wrong one "
                "on your labels."
            )
            fix += "" if trend.end else f" {WAYS_OUT_OF_ZERO_REWARD}"
            yield Finding("warning", "task-reward-constant", message, fix)


def _format_only(gains: Gains) -> Finding:
    shape = max(gains.improved_beside_task or gains.shape, key=lambda trend: trend.end)
    if not gains.task:
        message = f"Every reward grades only the format of a reply, and {shape}."
        return Finding("warning", "format-only", message, "Add a reward for the right answer.")
    task = max(gains.task, key=lambda trend: (trend.direction < 0, trend.direction))
    rest = ", but only because more replies can be parsed" if task.direction > 0 else ""
    is_format = shape.name == "parse_rate" or is_named_for_shape(shape.name)
    what = (
        "Only the format is being learned"
        if is_format
        else "Only a reward other than the task reward is improving"
    )
    fix = "Read the replies beside their images. Check the labels and box frame: `vlm-grpo check --rehearse`."
    return Finding("warning", "format-only", f"{what}: {shape}; {task}{rest}.", fix)
