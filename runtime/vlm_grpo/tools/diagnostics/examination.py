"""Collects the trends and findings of a run, on which the verdict is based."""

from dataclasses import dataclass
from typing import Literal

from vlm_grpo.core.findings import Finding
from vlm_grpo.tools.diagnostics.held_out import HeldOutScore, held_out_scores
from vlm_grpo.tools.diagnostics.non_finite import non_finite_finding
from vlm_grpo.training.health import symptoms
from vlm_grpo.training.health.gains import SOLVED, Gains
from vlm_grpo.training.health.history import OURS, History
from vlm_grpo.training.health.no_signal import NO_SIGNAL_CODES
from vlm_grpo.training.health.reward_roles import unknown_task
from vlm_grpo.training.health.run_kind import RunKind
from vlm_grpo.training.health.symptoms import Setup
from vlm_grpo.training.health.trends import Trend, loss_trend

Verdict = Literal["learning", "format_only", "no_signal", "diverged", "failed", "too_early", "unclear"]
Judgement = tuple[Verdict, str, str]  # verdict, summary, advice

_NO_SIGNAL_FROM_START = 5  # steps


@dataclass(frozen=True)
class Examination:
    history: History
    setup: Setup
    kind: RunKind
    gains: Gains
    loss: Trend | None  # of a cold start's loss, or of the KL to a teacher
    held_out: list[HeldOutScore]
    findings: list[Finding]  # errors first

    def finding(self, *codes: str) -> Finding | None:
        """The finding for the first of these codes that has one."""
        return next((one for code in codes for one in self.findings if one.code == code), None)


def examine(history: History) -> Examination:
    rows, setup = history.steps, _setup_of(history)
    gains, held_out = Gains.of(rows, history.rule), held_out_scores(history)
    kind = RunKind.of(rows)
    loss = loss_trend(rows, kind.loss_name) if kind.loss_name else None
    if kind.has_only_teacher:
        held_out = [score for score in held_out if score.best]  # without a reward, the scores are always 0
    seen: dict[str, Finding] = {}
    for finding in (
        *filter(None, [non_finite_finding(history)]),
        *(finding for row in rows for finding in symptoms.in_step(row, setup)),
        *symptoms.in_last_steps(rows, setup, _NO_SIGNAL_FROM_START),
        *symptoms.in_whole_run(rows, gains),
        *(_held_out_falls(score) for score in held_out if score.fell and (score.is_task or score.is_halved)),
        *filter(None, [unknown_task(history, gains.is_ambiguous)]),
    ):
        seen.setdefault(finding.code, finding)
    if not gains.improved_beside_task and seen.keys() & set(NO_SIGNAL_CODES):  # no reward has a signal
        seen.pop("format-only", None)
        seen.pop("task-reward-constant", None)
    if any(score.is_task and score.rose for score in held_out):
        seen.pop("format-only", None)
    if any(score.is_task and score.last >= SOLVED for score in held_out):
        seen.pop("entropy-collapsed", None)
    # The trainer's own warnings with these codes are dropped, because they were checked again on the complete run.
    stale = {*symptoms.CODES, "update-skipped"}
    if history.settings.get("rollout") == "vllm_server" and "sampler-gap" not in seen:
        stale.remove("sampler-gap")  # only the trainer knew the server's precision
    if history.rule.chosen or "accuracy-ambiguous" in seen:
        stale.add("accuracy-ambiguous")
    events = [event for event in history.events if event.level == "error" or event.code not in stale]
    findings = sorted([*seen.values(), *events], key=lambda one: (one.level != "error", one.code != "non-finite"))
    return Examination(history, setup, kind, gains, loss, held_out, findings)


def _held_out_falls(score: HeldOutScore) -> Finding:
    fix = "Use the best checkpoint (--keep_best_checkpoint), and train on more varied rows."
    if score.is_halved:
        fix = f"Read the held-out replies, then go back to step {score.best_step} with a lower learning rate."
    return Finding("warning", "held-out-falls", f"{score}. The fall is too large to be chance.", fix)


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
