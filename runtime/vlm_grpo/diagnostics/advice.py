"""What to do next with a run that has not plainly failed."""

from collections.abc import Iterator

from vlm_grpo.diagnostics.dead_steps import DEAD_CODES, latest_dead_steps
from vlm_grpo.diagnostics.examination import Examination
from vlm_grpo.diagnostics.history import WINDOW, History, column
from vlm_grpo.diagnostics.non_finite import broken_metrics

_LOW_RATE, _HIGH_RATE = 1e-5, 1e-3


def advice_or(run: Examination, otherwise: str) -> str:
    """Whatever speaks against going on comes first."""
    return next(_objections(run), otherwise)


def go_on(history: History) -> str:
    """The start of a sentence."""
    if history.finished:
        return "Train for more steps"
    if any(event.code == "interrupted" for event in history.events) and not history.is_running:
        return "It was stopped: resume it"
    if history.is_running is None:
        return "If it is still running, let it run"
    return "Let it run" if history.is_running else "It is not running: resume it"


def after_plateau(history: History) -> str:
    rate = max(column(history.steps, "learning_rate"), default=0.0) or history.settings.get("learning_rate") or 0
    change = "use more prompts a step"
    if rate >= _HIGH_RATE:
        change = f"lower the learning rate: {rate:g} is high for a pretrained model"
    elif 0 < rate <= _LOW_RATE:
        change = f"raise the learning rate from {rate:g}, or {change}"
    return f"Try the reward with `vlm-grpo check --rehearse`. If it is sound, {change}."


def _objections(run: Examination) -> Iterator[str]:
    rows = run.history.steps
    if row := next((row for row in reversed(rows[-WINDOW:]) if broken_metrics(row)), None):
        yield (
            f"Find out first why {' and '.join(broken_metrics(row))} stopped being finite at step "
            f"{row['step']:.0f}: read that step's replies, and see whether later steps have it too."
        )
    if finding := run.finding(*DEAD_CODES, "task-reward-constant", "held-out-falls"):
        yield finding.fix
    for score in run.held_out:
        if score.is_halved:
            yield f"{score}. Read the held-out replies first. If they have broken down, lower the learning rate."
    if finding := run.finding("error-logged", "run-stalled", "run-stopped"):
        yield finding.fix
    if dead := latest_dead_steps(rows, run.setup.has_groups):
        yield (
            f"From step {dead[0]['step']:.0f} on, the gradient is 0 or no group's rewards differ. That can be "
            "chance with few prompts a step. Read the replies, and try the reward: `vlm-grpo check --rehearse`."
        )
    codes = ("sampler-gap", "reward-collapsed", "rewards-disagree", "kl-exploding")
    if finding := run.finding(*codes):
        yield finding.fix
    if run.gains.is_falling:
        best = f"Keep the checkpoint nearest to step {run.gains.fall.step}. " if run.gains.fall else ""
        yield f"{best}Lower the learning rate, and see that the rows are shuffled."
