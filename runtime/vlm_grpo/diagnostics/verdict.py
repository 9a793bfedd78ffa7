"""One word for a run, with its evidence and the next thing to try."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from vlm_grpo.diagnostics import symptoms
from vlm_grpo.diagnostics.error_lines import QUOTE
from vlm_grpo.diagnostics.history import OURS, History, Row, column
from vlm_grpo.diagnostics.non_finite import non_finite_finding
from vlm_grpo.diagnostics.symptoms import FEWEST_STEPS, RUINOUS_KL, WINDOW, Gains, Setup
from vlm_grpo.findings import Finding

Verdict = Literal["learning", "format_only", "no_signal", "diverged", "failed", "too_early"]

# A flat reward under a live gradient is given this many logged steps before it is called a plateau.
PATIENCE = 100
_DEAD = ("no-signal", "no-learning", "no-gradient", "weights-unchanged")


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    summary: str
    next: str
    evidence: list[str]
    findings: list[Finding]

    def __str__(self) -> str:
        lines = [f"Verdict: {self.verdict}. {self.summary}", *(f"  - {fact}" for fact in self.evidence)]
        return "\n".join([*lines, f"Next: {self.next}"])


def diagnose(history: History) -> Diagnosis:
    gains = Gains.of(history.steps)
    findings = _findings(history, gains)
    verdict, summary, advice = _judge(history, gains, findings)
    evidence = list(_evidence(history, gains))
    has_zero_loss = any(abs(loss) < 1e-4 for loss in column(history.steps, "loss"))
    if (
        has_zero_loss
        and any(column(history.steps[-WINDOW:], "grad_norm"))
        and verdict not in ("failed", "diverged")
    ):
        evidence.append("A loss of 0 is normal: advantages cancel in its value, not in its gradient")
    return Diagnosis(verdict, summary, advice, evidence, findings)


def _findings(history: History, gains: Gains) -> list[Finding]:
    rows, setup = history.steps, _setup_of(history)
    seen: dict[str, Finding] = {}
    for finding in (
        *filter(None, [non_finite_finding(history)]),
        *(finding for row in rows for finding in symptoms.in_step(row, setup)),
        *symptoms.in_last_steps(rows, setup),
        *symptoms.in_whole_run(rows, gains),
    ):
        seen.setdefault(finding.code, finding)
    if not gains.format_rose and seen.keys() & set(_DEAD):  # nothing is being learned, not even the format
        seen.pop("format-only", None)
    if (direction := _held_out_direction(history.held_out)) > 0:
        seen.pop("format-only", None)
    elif direction < 0:
        message = f"Held-out {_held_out_change(history.held_out)}, by more than chance."
        fix = "Use the best checkpoint (--keep_best_checkpoint), and train on more varied rows."
        seen["held-out-falls"] = Finding("warning", "held-out-falls", message, fix)
    # What the trainer warned of on the way is judged afresh, on the whole run.
    stale = {*symptoms.CODES, "update-skipped"}
    if history.settings.get("rollout") == "vllm_server" and "sampler-gap" not in seen:
        stale.remove("sampler-gap")  # only the trainer knew the server's precision
    events = [event for event in history.events if event.level == "error" or event.code not in stale]
    return sorted(
        [*seen.values(), *events], key=lambda finding: (finding.level != "error", finding.code != "non-finite")
    )


def _judge(history: History, gains: Gains, findings: list[Finding]) -> tuple[Verdict, str, str]:
    rows, by_code = history.steps, {finding.code: finding for finding in reversed(findings)}
    if findings and (error := findings[0]).level == "error":
        return "diverged" if error.code == "non-finite" else "failed", _headline(error), error.fix
    is_learning = len(rows) >= FEWEST_STEPS and (gains.is_learning or _held_out_direction(history.held_out) > 0)
    if sign := by_code.get("reward-collapsed"):
        return "diverged", f"The reward collapsed: {sign.message}", sign.fix
    if (sign := by_code.get("kl-exploding")) and (not is_learning or median(column(rows[-5:], "kl")) > RUINOUS_KL):
        return "diverged", sign.message, sign.fix
    if is_learning:
        return (
            "learning",
            "It is getting better at the task, by more than noise.",
            _after_learning(history, by_code),
        )
    dead = next((by_code[code] for code in _DEAD if code in by_code), None)
    if sign := by_code.get("format-only"):
        return "format_only", "The replies have the right form, and their answers are no better.", sign.fix
    if dead:
        return "no_signal", dead.message, dead.fix
    return _without_trend(history, gains, by_code)


def _without_trend(history: History, gains: Gains, by_code: dict[str, Finding]) -> tuple[Verdict, str, str]:
    count, gap = len(history.steps), by_code.get("sampler-gap")
    if not count:
        advice = (
            "If this is the right file, compare the GPUs' load: idle is stuck, busy is slow. Under ZeRO-3, "
            "ds3_gather_for_generation false can make one step take hours."
        )
        return "too_early", "No step with a reward has been logged, and no error.", advice
    if count < FEWEST_STEPS:
        advice = "Train for more steps." if history.finished else "Let it run, and ask again after 20 steps."
        return (
            "too_early",
            f"Telling a trend from noise takes {FEWEST_STEPS} logged steps; this run has {count}.",
            advice,
        )
    advice = "Raise the learning rate or the prompts a step, and try the reward with `vlm-grpo check --rehearse`."
    advice = gap.fix if gap else advice
    if sign := by_code.get("rewards-disagree"):
        return "no_signal", "One of the task's rewards is falling, and their sum is no higher.", (gap or sign).fix
    if any(trend.direction < 0 for trend in gains.task):
        advice = gap.fix if gap else "Lower the learning rate, and see that the rows are shuffled."
        return "no_signal", "The task's reward is falling.", advice
    if count < PATIENCE and not history.finished:
        advice = gap.fix if gap else f"Let it run, and ask again after {PATIENCE} logged steps."
        return "too_early", "Nothing stops it from learning, and no gain stands out from the noise yet.", advice
    return "no_signal", f"After {count} logged steps, no gain stands out from the noise.", advice


def _after_learning(history: History, by_code: dict[str, Finding]) -> str:
    if "no-signal" in by_code:
        return "Its groups no longer differ, so more steps add nothing: evaluate it, or add harder rows."
    for code in ("held-out-falls", "sampler-gap", "rewards-disagree"):
        if code in by_code:
            return by_code[code].fix
    check = "compare it with the base model on held-out rows: `vlm-grpo eval`."
    return f"Now {check}" if history.finished else f"Let it run, then {check}"


def _headline(error: Finding) -> str:
    """Of a traceback, its last line."""
    lines = error.message.strip().splitlines() or [error.code]
    return lines[-1].partition(QUOTE)[0]


def _setup_of(history: History) -> Setup:
    settings = history.settings
    if not settings:
        return Setup("builtin" if history.trainer == OURS else "vllm")
    on_cpu = not any("memory/device_peak_gb" in row for row in history.steps[:1])
    exact = (
        on_cpu and settings.get("optim") != "adamw_bf16" if settings.get("bf16") is None else not settings["bf16"]
    )
    rollout = settings.get("rollout")
    if rollout == "vllm_server" or (rollout == "vllm" and settings.get("vllm_dtype") in ("bfloat16", "float16")):
        exact = False
    return Setup.of(rollout, bool(settings.get("debug_train")), settings.get("num_generations", 2), exact)


def _held_out_direction(rows: Sequence[Row]) -> int:
    """Whether held-out accuracy moved by three standard errors, a rise in readable replies aside."""
    if len(rows) < 2 or not all(math.isfinite(row.get(n, math.nan)) for row in rows for n in ("accuracy", "rows")):
        return 0
    first, last = rows[0], rows[-1]
    mean, change = (first["accuracy"] + last["accuracy"]) / 2, last["accuracy"] - first["accuracy"]
    if change > 0:
        change = max(0, change - max(0, last.get("parse_rate", 1) - first.get("parse_rate", 1)))
    return int(math.copysign(change**2 * last["rows"] > 9 * 2 * mean * (1 - mean), change))


def _held_out_change(rows: Sequence[Row]) -> str | None:
    for name in ("accuracy", "rewards/accuracy", "reward"):
        if len(values := column(rows, name)) > 1 and (any(values) or name == "reward"):
            return f"{name} went from {values[0]:.3g} to {values[-1]:.3g}"
    return None


def _evidence(history: History, gains: Gains) -> Iterator[str]:
    rows, recent = history.steps, history.steps[-WINDOW:]
    if not rows:
        return
    yield f"Steps logged by {history.trainer}: {len(rows)}, up to step {history.last_step}"
    yield from map(str, gains.task + gains.shape if len(rows) >= FEWEST_STEPS else [])
    if change := _held_out_change(history.held_out):
        yield f"Held-out {change}"
    facts = {
        "reward_std": "the rewards' deviation is {:.2g}",
        "frac_reward_zero_std": "{:.0%} of groups have no spread",
        "distinct_completions": "a group has {:.1f} different replies",
        "grad_norm": "the gradient norm is {:.3g}",
        "weights_changed": "an update moves {:.0%} of the weights",
        "kl": "the KL is {:.2g}",
    }
    known = [fact.format(fmean(values)) for name, fact in facts.items() if (values := column(recent, name))]
    if known:
        yield f"Lately {', '.join(known)}"
    yield from _speed(history)


def _speed(history: History) -> Iterator[str]:
    recent = history.steps[-WINDOW:]
    if not (seconds := column(recent, "time/step")):
        return
    replies = (history.settings.get("prompts_per_step") or 0) * (history.settings.get("num_generations") or 0)
    sampled = [row for row in recent if row.get("time/sample", 0) > 0 and "completion_length" in row]
    rates = [replies * row["completion_length"] / row["time/sample"] for row in sampled if replies]
    rate = f", and sampling writes {median(rates):,.0f} tokens a second" if rates else ""
    yield f"A step takes {median(seconds):.3g} s{rate}"
