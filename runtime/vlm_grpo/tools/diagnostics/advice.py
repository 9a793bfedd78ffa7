"""Advice on what to do next with a run that has not clearly failed."""

from collections.abc import Iterator

from vlm_grpo.core.findings import Finding
from vlm_grpo.tools.diagnostics.examination import Examination
from vlm_grpo.tools.diagnostics.non_finite import broken_metrics
from vlm_grpo.training.health.history import WINDOW, History, column
from vlm_grpo.training.health.no_signal import NO_SIGNAL_CODES, latest_steps_without_signal, with_ways_out

EVALUATE = "compare the trained model with the base model on held-out rows: `vlm-grpo eval`."
_LOW_RATE, _HIGH_RATE = 1e-5, 1e-3


def advice_or(run: Examination, otherwise: str) -> str:
    """The advice for the first reason not to continue the run, or `otherwise` if there is no such reason."""
    return next(_reasons_not_to_continue(run), otherwise)


def fix_for(run: Examination, finding: Finding) -> str:
    """The finding's fix. If an entropy collapse made the rewards in each group equal, the fix for the collapse."""
    return (run.finding("entropy-collapsed") or finding).fix if finding.code == "no-signal" else finding.fix


def how_to_continue(history: History) -> str:
    """Advice to continue training, worded as the start of a sentence."""
    if history.finished:
        return "Train for more steps"
    if any(event.code == "interrupted" for event in history.events) and not history.is_running:
        return "The run was stopped. Resume it"
    if history.is_running is None:
        return "If training is still in progress, let it run"
    return "Training is in progress. Let it run" if history.is_running else "The run is not active. Resume it"


def after_plateau(history: History) -> str:
    rate = max(column(history.steps, "learning_rate"), default=0.0) or history.settings.get("learning_rate") or 0
    change = "use more prompts per step"
    if rate >= _HIGH_RATE:
        change = f"lower the learning rate: {rate:g} is high for a pretrained model"
    elif 0 < rate <= _LOW_RATE:
        change = f"raise the learning rate from {rate:g}, or {change}"
    return f"Test the reward with `vlm-grpo check --rehearse`. If the reward works, {change}."


def _reasons_not_to_continue(run: Examination) -> Iterator[str]:
    rows = run.history.steps
    if row := next((row for row in reversed(rows[-WINDOW:]) if broken_metrics(row)), None):
        yield (
            f"First find out why {' and '.join(broken_metrics(row))} stopped being finite at step "
            f"{row['step']:.0f}. Read that step's replies, and check whether later steps are also affected."
        )
    if finding := run.finding(*NO_SIGNAL_CODES, "task-reward-constant", "held-out-falls"):
        yield fix_for(run, finding)
    for score in run.held_out:
        if score.is_halved:
            yield f"{score}. Read the held-out replies first. If they are degenerate, lower the learning rate."
    if finding := run.finding("error-logged", "run-stalled", "run-stopped"):
        yield finding.fix
    if no_signal := latest_steps_without_signal(rows, run.setup.has_groups):
        advice = (
            f"From step {no_signal[0]['step']:.0f} on, the gradient is 0 or no group's rewards differ. "
            "With few prompts per step, that can happen by chance. "
            "Read the replies, and test the reward with `vlm-grpo check --rehearse`."
        )
        yield with_ways_out(advice, rows) if run.kind.has_rewards else advice
    codes = ("sampler-gap", "reward-collapsed", "rewards-disagree", "kl-exploding", "entropy-collapsed")
    if finding := run.finding(*codes):
        yield finding.fix
    if run.gains.is_falling:
        best = f"Keep the checkpoint nearest to step {run.gains.fall.step}. " if run.gains.fall else ""
        yield f"{best}Lower the learning rate, and make sure that the rows are shuffled."
