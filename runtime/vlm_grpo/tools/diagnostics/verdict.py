"""The one-word verdict on a run, with its evidence and the next thing to try."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median

from vlm_grpo.core.findings import Finding
from vlm_grpo.tools.diagnostics.advice import EVALUATE, advice_or, after_plateau, fix_for, how_to_continue
from vlm_grpo.tools.diagnostics.error_lines import QUOTE
from vlm_grpo.tools.diagnostics.examination import Examination, Judgement, Verdict, examine
from vlm_grpo.tools.diagnostics.loss_verdict import approaches_teacher, judge_by_loss
from vlm_grpo.training.health.gains import FEWEST_STEPS, SOLVED
from vlm_grpo.training.health.history import WINDOW, History, column, latest, steps_covered
from vlm_grpo.training.health.no_signal import NO_SIGNAL_CODES
from vlm_grpo.training.health.symptoms import RUINOUS_KL, latest_kl
from vlm_grpo.training.health.trends import FEWEST_POINTS

# A flat reward with a non-zero gradient counts as a plateau only after PATIENCE steps, and only if a gain is ruled
# out. The gain to rule out is _PLATEAU_GAINS[0] per PATIENCE steps, up to at most _PLATEAU_GAINS[1].
PATIENCE = 100
_PLATEAU_GAINS = 0.035, 0.07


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
    verdict, summary, advice = _failed_or_diverged(run) or (
        _judge_by_reward(run) if run.kind.has_rewards else judge_by_loss(run)
    )
    evidence = list(_evidence(run))
    has_zero_loss = any(abs(loss) < 1e-4 for loss in column(history.steps, "loss"))
    has_gradient = any(column(history.steps[-1:], "grad_norm")) and not run.finding(*NO_SIGNAL_CODES)
    if has_zero_loss and has_gradient and run.kind.has_rewards and verdict not in ("failed", "diverged"):
        evidence.append("A loss of 0 is normal: the advantages cancel in the loss, but not in the gradient")
    return Diagnosis(verdict, summary, advice, evidence, run.findings)


def _failed_or_diverged(run: Examination) -> Judgement | None:
    if run.findings and (error := run.findings[0]).level == "error":
        return "diverged" if error.code == "non-finite" else "failed", _headline(error), error.fix
    if finding := run.finding("reward-collapsed"):
        return "diverged", f"The reward collapsed: {finding.message}", finding.fix
    if (finding := run.finding("held-out-falls")) and any(one.fell and one.is_halved for one in run.held_out):
        return "diverged", finding.message, finding.fix
    if (finding := run.finding("kl-exploding")) and (
        not _has_gained(run) or latest_kl(run.history.steps) > RUINOUS_KL
    ):
        return "diverged", finding.message, finding.fix
    return None


def _judge_by_reward(run: Examination) -> Judgement:
    return _with_gain(run) or approaches_teacher(run) or _without_gain(run) or _without_trend(run)


def _has_gained(run: Examination) -> bool:
    held_out_rose = any(score.is_task and score.rose for score in run.held_out)
    is_long_enough = steps_covered(run.history.steps) >= FEWEST_STEPS
    return is_long_enough and (held_out_rose or (run.gains.rose and not run.gains.is_ambiguous))


def _with_gain(run: Examination) -> Judgement | None:
    """A gain over the whole run is `learning` only if the latest steps confirm it."""
    if not _has_gained(run):
        return None
    history, fall = run.history, run.gains.fall
    if fall and fall.is_sure:
        return "no_signal", f"The task's reward rose, and is falling again: {fall}.", advice_or(run, "")
    if no_signal := run.finding(*NO_SIGNAL_CODES):
        ends = [fmean(column(history.steps[-2:], trend.name) or [0.0]) for trend in run.gains.task]
        ends = ends or [score.last for score in run.held_out if score.is_task]
        if no_signal.code != "no-signal" or min(ends, default=0.0) < SOLVED:
            return (
                "no_signal",
                (f"The model improved earlier, but has stopped improving. {no_signal.message}"),
                fix_for(run, no_signal),
            )
        advice = (
            "Rewards no longer differ within a group, so more steps will not help. "
            "Evaluate the model, or add harder rows."
        )
        return "learning", "The model got better at the task, by more than noise.", advice
    if (finding := run.finding("held-out-falls")) and not any(score.rose for score in run.held_out[:1]):
        return (
            "unclear",
            (f"The training reward rose, but the model may be overfitting. {finding.message}"),
            finding.fix,
        )
    if fall:
        advice = f"Compare the checkpoint nearest to step {fall.step} with the latest: `vlm-grpo eval`."
        return "too_early", f"The task's reward rose, but may be falling again: {fall}.", advice_or(run, advice)
    advice = f"Now {EVALUATE}" if history.finished else f"{how_to_continue(history)}, then {EVALUATE}"
    if run.finding("entropy-collapsed"):
        return "learning", "The model got better at the task, until its entropy collapsed.", advice_or(run, advice)
    return "learning", "The model is getting better at the task, by more than noise.", advice_or(run, advice)


def _without_gain(run: Examination) -> Judgement | None:
    gains = run.gains
    if finding := run.finding("format-only"):
        later = (
            f" {how_to_continue(run.history)} if you find no problem. "
            "The task often improves 100 steps or more after the format."
        )
        advice = advice_or(run, finding.fix + later * bool(gains.task))
        return "format_only", "The replies earn reward for their format, but their answers are no better.", advice
    if finding := run.finding(*NO_SIGNAL_CODES):
        return "no_signal", finding.message, fix_for(run, finding)
    if gains.is_ambiguous and (finding := run.finding("accuracy-ambiguous")):
        summary = "Only some of the rewards rose, and it is not known which one is the task's."
        return "unclear", summary, finding.fix
    if (finding := run.finding("task-reward-constant")) and all(trend.is_constant for trend in gains.task):
        return "no_signal", finding.message, finding.fix
    if run.finding("rewards-disagree"):
        summary = "One of the task's rewards is falling, and the sum of those rewards has not risen."
        return "no_signal", summary, advice_or(run, "")
    if gains.is_falling:
        return "no_signal", "The task's reward is falling.", advice_or(run, "")
    if finding := run.finding("held-out-falls"):
        return "no_signal", finding.message, finding.fix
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
        return (
            "too_early",
            summary,
            advice_or(run, (f"{how_to_continue(history)}, and run `diagnose` again after 20 logged steps.")),
        )
    if lost := [score for score in run.held_out if score.is_halved and score.last <= 0 < score.first]:
        return "unclear", f"{lost[0]}, on too few rows to rule out chance.", advice_or(run, "")
    if run.kind.has_skipped_prompts:
        return _without_held_out_gain(run)
    limit = min(_PLATEAU_GAINS[0] * steps / PATIENCE, _PLATEAU_GAINS[1])
    is_flat = bool(task) and all(trend.rules_out(limit) for trend in task) and not run.gains.fall
    if steps >= PATIENCE and is_flat and not run.gains.may_improve_beside_task:
        summary = f"After {steps} steps the task's reward has not risen by more than {limit:.2g}."
        return "no_signal", summary, advice_or(run, after_plateau(history))
    summary = "No gain on the task stands out from the noise yet, and a slow gain is not ruled out."
    advice = f"{how_to_continue(history)}, and run `diagnose` again after {PATIENCE} steps."
    if steps >= PATIENCE:
        advice = f"The training reward is too noisy to show a trend, so {EVALUATE}"
    return "too_early", summary, advice_or(run, advice)


def _without_held_out_gain(run: Examination) -> Judgement:
    """For a run that skips prompts, whose training reward shows nothing."""
    if not any(score.is_task for score in run.held_out):
        summary = "This run skips prompts, so only held-out scores can show learning, and it has fewer than two."
        verdict: Verdict = "too_early" if run.history.held_out and not run.history.finished else "unclear"
        return verdict, summary, advice_or(run, f"To find out, {EVALUATE}")
    summary = "No gain on the held-out rows stands out from the noise yet."
    advice = f"{how_to_continue(run.history)}, or {EVALUATE} Its paired test can detect a smaller gain."
    return "too_early", summary, advice_or(run, advice)


def _without_steps(run: Examination) -> Judgement:
    if finding := run.finding("log-format-unknown"):
        return "unclear", finding.message, finding.fix
    advice = (
        "If this is the right file, check the GPUs' load. Idle GPUs mean that the run is stuck, "
        "and busy GPUs mean that it is slow. Under ZeRO-3, "
        "ds3_gather_for_generation false can make one step take hours."
    )
    if run.history.is_running is False or run.history.finished:
        advice = "The run is not active. Its console log says why it took no step."
    summary = "The log has no error, and no step with a reward in a format that `diagnose` can read."
    return "too_early", summary, advice_or(run, advice)


def _headline(error: Finding) -> str:
    """The error's message, or only the last line if the message is a traceback."""
    lines = error.message.strip().splitlines() or [error.code]
    return lines[-1].partition(QUOTE)[0]


def _evidence(run: Examination) -> Iterator[str]:
    history, gains = run.history, run.gains
    rows, recent = history.steps, latest(history.steps, WINDOW) or history.steps
    if not rows:
        return
    last_step_note = f"up to step {history.last_step}" if history.is_numbered else "which the log does not number"
    yield f"Steps logged by {history.trainer}: {len(rows)}, {last_step_note}"
    if run.loss:
        yield str(run.loss)
    if run.kind.has_skipped_prompts:
        yield "Prompts were skipped, so the training reward is not comparable between steps"
    yield from map(str, gains.task + gains.shape)
    yield from (f"The penalty {trend}" for trend in gains.penalties)
    if gains.fall:
        yield f"{gains.fall}{'' if gains.fall.is_sure else ', which may be noise'}"
    yield from map(str, run.held_out)
    if run.kind.is_supervised and len(parsed := column(history.held_out, "parse_rate")) > 1:
        yield f"Held-out parse_rate went from {parsed[0]:.3g} to {parsed[-1]:.3g}"
    of_rewards = {
        "reward_std": "the rewards' standard deviation is {:.2g}",
        "frac_reward_zero_std": "{:.0%} of groups have equal rewards (lower is better)",
    }
    facts = (of_rewards if run.kind.has_rewards else {}) | {
        "distinct_completions": "a group has {:.1f} different replies",
        "grad_norm": "the gradient norm is {:.3g}",
        "weights_changed": "an update changes {:.0%} of the weights",
        "kl": "the KL is {:.2g}",
        "entropy": "the entropy is {:.2g} nats per token",
    }
    known = [fact.format(fmean(values)) for name, fact in facts.items() if (values := column(recent, name))]
    if known:
        yield f"In the latest steps, {', '.join(known)}"
    yield from _speed(history)


def _speed(history: History) -> Iterator[str]:
    recent = history.steps[-WINDOW:]
    if not (seconds := column(recent, "time/step")):
        return
    replies = (history.settings.get("prompts_per_step") or 0) * (history.settings.get("num_generations") or 0)
    sampled = [row for row in recent if row.get("time/sample", 0) > 0 and "completion_length" in row]
    rates = [replies * row["completion_length"] / row["time/sample"] for row in sampled if replies]
    rate = f", and sampling generates {median(rates):,.0f} tokens per second" if rates else ""
    yield f"A step takes {median(seconds):.3g} s{rate}"
