"""The few numbers that sum up a run. One step's reward is mostly noise, so each is a mean of several."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from vlm_grpo.tools.diagnostics.held_out import task_score_name
from vlm_grpo.tools.report.charts import LOSS_TITLES
from vlm_grpo.tools.report.gallery import evenly_spaced
from vlm_grpo.training.health.history import History, column, names_in
from vlm_grpo.training.health.reward_roles import PREFIX, roles_in
from vlm_grpo.training.health.run_kind import RunKind
from vlm_grpo.training.health.trends import Trend, fall_of, fresh_rollouts, loss_trend, trend_of

_ALL_STEPS = "mean of all steps"


@dataclass(frozen=True)
class Figure:
    title: str
    value: str
    basis: str = ""  # what the value was computed from, if that varies between runs


def figures_of(history: History) -> list[Figure]:
    kind, figures = RunKind.of(history.steps), [Figure("Steps", f"{history.last_step:,}")]
    if kind.has_comparable_rewards:
        figures += _rewards(history)
    if kind.loss_name:
        figures += _loss(history, kind.loss_name)
    figures += _held_out(history, kind)
    if seconds := sum(column(history.steps, "time/step")):
        unit, size = ("h", 3600) if seconds > 5400 else ("min", 60) if seconds > 90 else ("s", 1)
        figures.append(Figure("Time in steps", f"{seconds / size:.1f} {unit}"))
    return figures


def _rewards(history: History) -> Iterator[Figure]:
    steps, roles = fresh_rollouts(history.steps), roles_in(history.steps, history.rule)
    task = roles.task if roles.is_settled and len(names_in(steps, PREFIX)) > 1 else []
    for name in dict.fromkeys([*task, "reward"]):
        title = "Reward" if name == "reward" else f"Reward: {name.removeprefix(PREFIX)}"
        trend, fall = trend_of(steps, name), fall_of(steps, name)
        if trend and fall and fall.is_sure:
            yield Figure(title, f"{trend.start:.2f} → peak {fall.peak:.2f} → {fall.end:.2f}")
        elif trend:
            yield Figure(title, _change(trend, ".2f"))
        elif values := column(steps, name):
            yield Figure(title, f"{fmean(values):.2f}", _ALL_STEPS)


def _loss(history: History, name: str) -> Iterator[Figure]:
    if trend := loss_trend(history.steps, name):
        yield Figure(LOSS_TITLES[name], _change(trend, ".3g"))
    elif values := column(history.steps, name):
        yield Figure(LOSS_TITLES[name], f"{fmean(values):.3g}", _ALL_STEPS)


def _held_out(history: History, kind: RunKind) -> Iterator[Figure]:
    rows = column(history.held_out[-1:], "accuracy_rows") or column(history.held_out[-1:], "rows")
    for name in [task_score_name(history) or "reward", *(["parse_rate"] if kind.is_supervised else [])]:
        scores = column(history.held_out, name)
        if scores and (any(scores) or not kind.has_only_teacher):
            title = f"Held-out {name.replace(PREFIX, 'reward: ').replace('parse_rate', 'parse rate')}"
            value = " → ".join(f"{score:.2f}" for score in evenly_spaced(scores, 2))
            yield Figure(title, value, f"{rows[0]:,.0f} rows" if rows and name != "parse_rate" else "")


def _change(trend: Trend, style: str) -> str:
    note = "" if trend.direction or trend.is_constant else " (within noise)"
    return f"{trend.start:{style}} → {trend.end:{style}}{note}"
