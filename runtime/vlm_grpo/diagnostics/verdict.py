"""One word for a run, with its evidence and the next thing to try."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from vlm_grpo.diagnostics.advice import advice_or, after_plateau, go_on
from vlm_grpo.diagnostics.dead_steps import DEAD_CODES
from vlm_grpo.diagnostics.error_lines import QUOTE
from vlm_grpo.diagnostics.examination import Examination, examine
from vlm_grpo.diagnostics.gains import FEWEST_STEPS
from vlm_grpo.diagnostics.history import WINDOW, History, column, latest, steps_covered
from vlm_grpo.diagnostics.symptoms import RUINOUS_KL, latest_kl
from vlm_grpo.diagnostics.trends import FEWEST_POINTS
from vlm_grpo.findings import Finding

Verdict = Literal["learning", "format_only", "no_signal", "diverged", "failed", "too_early", "unclear"]
Judgement = tuple[Verdict, str, str]  # with its summary and advice

# A flat reward under a live gradient is a plateau only after this many steps, and only if a gain is ruled out:
# the first of these over that many steps, growing to the second in a longer run.
PATIENCE = 100
_PLATEAU_GAINS = 0.035, 0.07
_SOLVED = 0.9
_EVALUATE = "compare it with the base model on held-out rows: `vlm-grpo eval`."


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
    run = examine(history)
    verdict, summary, advice = _broken(run) or _with_gain(run) or _without_gain(run) or _without_trend(run)
    evidence = list(_evidence(run))
    has_zero_loss = any(abs(loss) < 1e-4 for loss in column(history.steps, "loss"))
    is_alive = any(column(history.steps[-1:], "grad_norm")) and not run.finding(*DEAD_CODES)
    if has_zero_loss and is_alive and verdict not in ("failed", "diverged"):
        evidence.append("A loss of 0 is normal: advantages cancel in its value, not in its gradient")
    return Diagnosis(verdict, summary, advice, evidence, run.findings)


def _broken(run: Examination) -> Judgement | None:
    if run.findings and (error := run.findings[0]).level == "error":
        return "diverged" if error.code == "non-finite" else "failed", _headline(error), error.fix
    if sign := run.finding("reward-collapsed"):
        return "diverged", f"The reward collapsed: {sign.message}", sign.fix
    if (sign := run.finding("held-out-falls")) and any(one.fell and one.is_halved for one in run.held_out):
        return "diverged", sign.message, sign.fix
    if (sign := run.finding("kl-exploding")) and (
        not _has_gained(run) or latest_kl(run.history.steps) > RUINOUS_KL
    ):
        return "diverged", sign.message, sign.fix
    return None


def _has_gained(run: Examination) -> bool:
    held_out_rose = any(score.is_task and score.rose for score in run.held_out)
    is_long_enough = steps_covered(run.history.steps) >= FEWEST_STEPS
    return is_long_enough and (held_out_rose or (run.gains.rose and not run.gains.is_ambiguous))


def _with_gain(run: Examination) -> Judgement | None:
    """A gain over the whole run is `learning` only if the latest steps bear it out."""
    if not _has_gained(run):
        return None
    history, fall = run.history, run.gains.fall
    if fall and fall.is_sure:
        return "no_signal", f"The task's reward rose, and is falling again: {fall}.", advice_or(run, "")
    if dead := run.finding(*DEAD_CODES):
        ends = [fmean(column(history.steps[-2:], trend.name) or [0.0]) for trend in run.gains.task]
        if dead.code != "no-signal" or min(ends, default=0.0) < _SOLVED:
            return "no_signal", f"It gained earlier, and has stopped. {dead.message}", dead.fix
        advice = "Its groups no longer differ, so more steps add nothing: evaluate it, or add harder rows."
        return "learning", "It got better at the task, by more than noise.", advice
    if (sign := run.finding("held-out-falls")) and not any(score.rose for score in run.held_out[:1]):
        return "unclear", f"The training reward rose, but it may be overfitting. {sign.message}", sign.fix
    if fall:
        advice = f"Compare the checkpoint nearest to step {fall.step} with the latest: `vlm-grpo eval`."
        return "too_early", f"It gained, but may be falling again: {fall}.", advice_or(run, advice)
    advice = f"Now {_EVALUATE}" if history.finished else f"{go_on(history)}, then {_EVALUATE}"
    return "learning", "It is getting better at the task, by more than noise.", advice_or(run, advice)


def _without_gain(run: Examination) -> Judgement | None:
    gains = run.gains
    if sign := run.finding("format-only"):
        later = f" {go_on(run.history)} if they are sound: the task often lags the format by 100 steps or more."
        advice = advice_or(run, sign.fix + later * bool(gains.task))
        return "format_only", "The replies' form is rewarded, and their answers are no better.", advice
    if sign := run.finding(*DEAD_CODES):
        return "no_signal", sign.message, sign.fix
    if gains.is_ambiguous and (sign := run.finding("accuracy-ambiguous")):
        summary = "Only some of the rewards rose, and it is not known which one is the task's."
        return "unclear", summary, sign.fix
    if (sign := run.finding("task-reward-constant")) and all(trend.is_constant for trend in gains.task):
        return "no_signal", sign.message, sign.fix
    if run.finding("rewards-disagree"):
        summary = "One of the task's rewards is falling, and their sum is no higher."
        return "no_signal", summary, advice_or(run, "")
    if gains.is_falling:
        return "no_signal", "The task's reward is falling.", advice_or(run, "")
    if sign := run.finding("held-out-falls"):
        return "no_signal", sign.message, sign.fix
    return None


def _without_trend(run: Examination) -> Judgement:
    history, task = run.history, run.gains.task
    count, steps = len(history.steps), steps_covered(history.steps)
    if not count:
        return _without_steps(run)
    if steps < FEWEST_STEPS or count < FEWEST_POINTS:
        summary = f"Telling a trend from noise takes {FEWEST_STEPS} steps; this log has {count}."
        if steps > count:
            summary = (
                f"Telling a trend from noise takes {FEWEST_POINTS} logged steps or more; this log has {count}."
            )
        return "too_early", summary, advice_or(run, f"{go_on(history)}, and ask again after 20 logged steps.")
    if lost := [score for score in run.held_out if score.is_halved and score.last <= 0 < score.first]:
        return "unclear", f"{lost[0]}, on too few rows to rule out chance.", advice_or(run, "")
    limit = min(_PLATEAU_GAINS[0] * steps / PATIENCE, _PLATEAU_GAINS[1])
    is_flat = bool(task) and all(trend.rules_out(limit) for trend in task) and not run.gains.fall
    if steps >= PATIENCE and is_flat and not run.gains.may_improve_beside_task:
        summary = f"After {steps} steps the task's reward has not risen by more than {limit:.2g}."
        return "no_signal", summary, advice_or(run, after_plateau(history))
    summary = "No gain on the task stands out from the noise yet, and a slow one is not ruled out."
    advice = f"{go_on(history)}, and ask again after {PATIENCE} steps."
    if steps >= PATIENCE:
        advice = f"Its steps are too noisy to tell, so {_EVALUATE}"
    return "too_early", summary, advice_or(run, advice)


def _without_steps(run: Examination) -> Judgement:
    if sign := run.finding("log-format-unknown"):
        return "unclear", sign.message, sign.fix
    advice = (
        "If this is the right file, compare the GPUs' load: idle is stuck, busy is slow. Under ZeRO-3, "
        "ds3_gather_for_generation false can make one step take hours."
    )
    if run.history.is_running is False or run.history.finished:
        advice = "It is not running. Its console log says why it took no step."
    summary = "No step with a reward has been logged in a form that is read here, and no error."
    return "too_early", summary, advice_or(run, advice)


def _headline(error: Finding) -> str:
    """Of a traceback, its last line."""
    lines = error.message.strip().splitlines() or [error.code]
    return lines[-1].partition(QUOTE)[0]


def _evidence(run: Examination) -> Iterator[str]:
    history, gains = run.history, run.gains
    rows, recent = history.steps, latest(history.steps, WINDOW) or history.steps
    if not rows:
        return
    reach = f"up to step {history.last_step}" if history.is_numbered else "which the log does not number"
    yield f"Steps logged by {history.trainer}: {len(rows)}, {reach}"
    yield from map(str, gains.task + gains.shape)
    yield from (f"The penalty {trend}" for trend in gains.penalties)
    if gains.fall:
        yield f"{gains.fall}{'' if gains.fall.is_sure else ', which may be noise'}"
    yield from map(str, run.held_out)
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
