"""The verdict on a run that imitates: a cold start follows given replies, and distillation follows a teacher."""

from statistics import median

from vlm_grpo.tools.diagnostics.advice import EVALUATE, advice_or, how_to_continue
from vlm_grpo.tools.diagnostics.examination import Examination, Judgement
from vlm_grpo.training.health.gains import FEWEST_STEPS
from vlm_grpo.training.health.history import column, steps_covered
from vlm_grpo.training.health.no_signal import NO_SIGNAL_CODES
from vlm_grpo.training.health.trends import FEWEST_POINTS, Trend

_LATEST = 3  # logged steps
_DIVERGED = 2  # times the loss at the start
_PATIENCE = 100  # steps


def judge_by_loss(run: Examination) -> Judgement:
    """For a run with no training reward."""
    history, loss = run.history, run.loss
    if finding := run.finding(*NO_SIGNAL_CODES):
        return "no_signal", finding.message, finding.fix
    wait = f"{how_to_continue(history)}, and run `diagnose` again."
    if not loss:
        summary = (
            f"Telling a trend from noise takes {FEWEST_POINTS} logged steps; this log has {len(history.steps)}."
        )
        return "too_early", summary, advice_or(run, wait)
    what = "The loss" if run.kind.is_supervised else "The KL to the teacher"
    latest = _latest(run, loss)
    if loss.direction > 0 or (loss.direction < 0 and latest >= loss.start):
        summary = f"{what} is rising: it was {loss.start:.3g} in the first steps, and is {latest:.3g} now."
        has_diverged = latest > _DIVERGED * abs(loss.start)
        return "diverged" if has_diverged else "no_signal", summary, "Train again with a lower learning rate."
    if finding := run.finding("held-out-falls"):
        if loss.direction < 0:
            return "unclear", f"{what} fell, but so did the held-out score. {finding.message}", finding.fix
        return "no_signal", finding.message, finding.fix
    if loss.direction < 0:
        return _learning(run)
    if any(score.is_task and score.rose for score in run.held_out):
        return "learning", "The held-out score rose by more than noise.", _next_stage(run)
    if (steps := steps_covered(history.steps)) >= _PATIENCE:
        advice = "If it is already near 0, there is nothing to learn. Otherwise, raise the learning rate."
        return "no_signal", f"{what} has not fallen in {steps} steps.", advice_or(run, advice)
    return "too_early", f"{what} has not fallen by more than noise yet.", advice_or(run, wait)


def approaches_teacher(run: Examination) -> Judgement | None:
    """For a run with a teacher beside its rewards. A flat reward is no fault while the teacher's KL falls."""
    loss = run.loss
    if not loss or loss.direction >= 0 or _latest(run, loss) >= loss.start:
        return None
    if steps_covered(run.history.steps) < FEWEST_STEPS or run.gains.is_falling:
        return None
    if run.finding(*NO_SIGNAL_CODES, "format-only", "held-out-falls", "rewards-disagree"):
        return None
    verdict, summary, advice = _learning(run)
    return verdict, f"{summary} No gain in the task's reward stands out yet.", advice


def _latest(run: Examination, loss: Trend) -> float:
    return median(column(run.history.steps, loss.name)[-_LATEST:])


def _learning(run: Examination) -> Judgement:
    if run.kind.is_supervised:
        return "learning", "The model is learning the given replies: the loss fell.", _next_stage(run)
    return "learning", "The model is moving towards its teacher: the KL to the teacher fell.", _next_stage(run)


def _next_stage(run: Examination) -> str:
    advice = EVALUATE
    if run.kind.is_supervised:
        advice = "pass the run's folder to `vlm-grpo train` as --model_name_or_path."
    history = run.history
    return advice_or(run, f"Now {advice}" if history.finished else f"{how_to_continue(history)}, then {advice}")
