"""Compares a run with a baseline, metric by metric, using XTuner's methods."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vlm_grpo.config.yaml_file import read_config
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt
from vlm_grpo.tools.diagnostics.held_out import task_score_name
from vlm_grpo.tools.diagnostics.non_finite import non_finite_finding
from vlm_grpo.training.health.history import HELD_OUT, History, column, names_in, our_name, steps_covered
from vlm_grpo.training.health.reward_roles import roles_in, unknown_task
from vlm_grpo.training.health.run_kind import RunKind

Series = list[tuple[int, float]]

_NOISY = ("reward", "completion_length")  # their checks use the 80th percentile of the error by default
_FORM = "Write METRIC:METHOD:THRESHOLD[:pNN], as in reward:absolute:0.1:p80."
_FILE_FORM = (
    "Write `check_metrics:` followed by a list of checks with the keys metric, method, threshold, [operator], "
    "[aggregate]."
)


class Check(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    metric: str = Field(min_length=1)
    method: Literal["absolute", "relative", "slowdown", "value"]
    threshold: float = Field(allow_inf_nan=False)
    operator: Literal["<", "<="] = "<="
    aggregate: float | None = Field(None, ge=0, le=100)

    @property
    def percentile(self) -> float:
        return (80 if our_name(self.metric) in _NOISY else 100) if self.aggregate is None else self.aggregate

    def error(self, value: float, baseline: float) -> float:
        if self.method == "relative":
            return abs(value / baseline - 1) if baseline else math.inf if value else 0.0
        return {"absolute": abs(value - baseline), "slowdown": max(0.0, value - baseline), "value": value}[
            self.method
        ]


@dataclass(frozen=True)
class CheckResult:
    check: Check
    measured: float | None
    problem: Finding | None

    def to_json(self) -> dict[str, Any]:
        measured = self.measured if self.measured is not None and math.isfinite(self.measured) else None
        fields = self.check.model_dump() | {"aggregate": self.check.percentile}
        return fields | {"measured": measured, "passed": self.problem is None}

    def __str__(self) -> str:
        check, measured = self.check, "not measured" if self.measured is None else f"{self.measured:.4g}"
        aggregate = "worst step" if check.percentile == 100 else f"p{check.percentile:g}"
        limit = f"needs {check.operator} {check.threshold:g}"
        return (
            f"{'FAIL' if self.problem else 'ok  '}  {check.metric}: {check.method}, {aggregate}: {measured} "
            f"({limit})"
        )


def parse_check(text: str) -> Check:
    parts = text.split(":")
    if len(parts) not in (3, 4):
        raise InputError("bad-argument", f"The check {excerpt(text)} has {len(parts)} parts.", _FORM)
    fields = dict(zip(("metric", "method", "threshold"), parts, strict=False))
    return _validated(fields | ({"aggregate": parts[3].removeprefix("p")} if parts[3:] else {}), _FORM)


def read_checks(path: Path) -> list[Check]:
    values = read_config(path).values
    nested = values.get("assert_info")
    listed = (nested if isinstance(nested, dict) else values).get("check_metrics")
    if not isinstance(listed, list) or not listed:
        raise InputError("bad-config", "The file lists no checks.", _FILE_FORM, str(path))
    return [_validated(fields, _FILE_FORM, str(path)) for fields in listed]


def default_checks(run: History, baseline: History) -> list[Check]:
    """Checks of the reward or the loss, and of the other default metrics that the baseline logged.

    Time is not checked, because it depends on the machine.
    """
    held_out = dict.fromkeys([task_score_name(baseline) or "reward", "reward"])
    optional = [
        Check(metric="completion_length", method="relative", threshold=0.25),
        *(Check(metric=HELD_OUT + name, method="absolute", threshold=0.1) for name in held_out),
        *(
            Check(metric=name, method="absolute", threshold=0.1, aggregate=80)
            for name in _task_rewards_to_check(run, baseline)
        ),
    ]
    kind = RunKind.of(baseline.steps)
    names = filter(None, ["reward" if kind.has_rewards else None, kind.loss_name])
    main = [Check(metric=name, method="absolute", threshold=0.1, aggregate=80) for name in names]
    return main + [check for check in optional if _series(baseline, check.metric)]


def _task_rewards_to_check(run: History, baseline: History) -> list[str]:
    """The task's rewards, if other rewards vary and so could hide a change of the task's rewards in the total."""
    roles, rows = roles_in(baseline.steps, baseline.rule), run.steps + baseline.steps
    others_vary = any(len(set(column(rows, name))) > 1 for name in roles.shape + roles.penalties)
    task = roles.task if roles.is_settled and (others_vary or len(roles.task) > 1) else []
    return [name for name in task if name != "reward" and column(run.steps, name)]


def compare(run: History, baseline: History, checks: Sequence[Check]) -> tuple[list[CheckResult], list[Finding]]:
    """Returns the result of each check, and every finding that makes the comparison fail."""
    results = [_apply(check, run, baseline) for check in checks]
    is_reported = any(result.problem and result.problem.code == "non-finite" for result in results)
    events = [*run.events, None if is_reported else non_finite_finding(run)]
    problems = [event for event in events if event and event.level == "error"]
    if len(run.steps) != len(baseline.steps):
        message = f"The run logged {len(run.steps)} steps, and the baseline {len(baseline.steps)}."
        problems.append(
            Finding("error", "steps-differ", message, "Use the same number of steps in both runs.", str(run.path))
        )
    return results, problems + [result.problem for result in results if result.problem]


def comparison_warnings(run: History, baseline: History, checks: Sequence[Check]) -> Iterator[Finding]:
    """Warnings about what the comparison does not cover. `checks` holds only the checks that the user passed."""
    if not checks and run.held_out and not baseline.held_out:
        message = "The run's held-out scores are not compared: the baseline has none."
        yield Finding("warning", "metric-missing", message, "Pass the baseline's run folder.", str(baseline.path))
    if not checks or any(our_name(check.metric) == f"{HELD_OUT}accuracy" for check in checks):
        yield from filter(None, [unknown_task(baseline) or unknown_task(run)])
    yield from dict.fromkeys(run.reading_problems + baseline.reading_problems)
    spans = [steps_covered(one.steps) for one in (run, baseline)]
    is_numbered = run.is_numbered and baseline.is_numbered
    if is_numbered and len(run.steps) == len(baseline.steps) and spans[0] != spans[1]:
        message = (
            f"Log entries are paired by position, but they cover {spans[0]} steps in the run and {spans[1]} in "
            "the baseline."
        )
        yield Finding("warning", "steps-differ", message, "Log both runs at the same steps.", str(run.path))


def _apply(check: Check, run: History, baseline: History) -> CheckResult:
    other = run if check.method == "value" else baseline
    ours, theirs = _series(run, check.metric), _series(other, check.metric)
    for history, series in ((run, ours), (other, theirs)):
        if problem := _why_unusable(check.metric, history, series, max(len(ours), len(theirs))):
            return CheckResult(check, None, problem)
    errors = [check.error(value, base) for (_, value), (_, base) in zip(ours, theirs, strict=True)]
    # Rounded, so that 0.4 against 0.3 is within 0.1. Infinities would interpolate to NaN.
    measured = round(float(np.percentile(np.minimum(errors, 1e200), check.percentile)), 12)
    measured = math.inf if measured > 1e100 else measured
    if measured < check.threshold or (check.operator == "<=" and measured == check.threshold):
        return CheckResult(check, measured, None)
    worst = int(np.argmax(errors))
    message = (
        f"{check.metric} fails its {check.method} check: {measured:.4g}, with a limit of {check.threshold:g}. "
    )
    message += f"At the worst step ({ours[worst][0]}), the run has {ours[worst][1]:.4g}"
    message += "." if check.method == "value" else f" and the baseline has {theirs[worst][1]:.4g}."
    fix = "Look at both runs with `vlm-grpo report`. If the change is intended, make this run the baseline."
    return CheckResult(check, measured, Finding("error", "metric-differs", message, fix))


def _why_unusable(metric: str, history: History, series: Series, wanted: int) -> Finding | None:
    """A check fails if its metric is missing, incomplete or not finite."""
    file = str(history.path)
    if not series:
        known = names_in(history.steps, "") + [HELD_OUT + name for name in names_in(history.held_out, "")]
        fix = f"{did_you_mean(metric, known)}Log it in both runs, or drop its check."
        return Finding("error", "metric-missing", f"{metric} was not logged.", fix, file)
    if step := next((str(step) for step, value in series if not math.isfinite(value)), None):
        message = f"{metric} is not finite at step {step}."
        return Finding("error", "non-finite", message, "Run `vlm-grpo diagnose` to find the cause.", file)
    if len(series) < wanted:
        message = f"{metric} was logged {len(series)} times in this run, and {wanted} times in the other run."
        return Finding("error", "metric-missing", message, "Log it at the same steps in both runs.", file)
    return None


def _series(history: History, metric: str) -> Series:
    name = our_name(metric)
    rows = history.held_out if name.startswith(HELD_OUT) else history.steps
    name = name.removeprefix(HELD_OUT)
    return [(int(row["step"]), row[name]) for row in rows if name in row]


def _validated(fields: Any, fix: str, file: str | None = None) -> Check:
    try:
        return Check.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        message = (
            f"In the check {excerpt(fields, 160)}, {'.'.join(map(str, problem['loc'])) or 'the entry'} is wrong"
        )
        raise InputError("bad-value", f"{message}: {problem['msg']}.", fix, file) from error
