"""Trying each environment on a few rows, before any weight loads. No torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vlm_grpo.config.episode_settings import BUILT_IN, FOR_EPISODES_ONLY, ZOOM_TOOL, file_and_class
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt
from vlm_grpo.data.example import Example, Message
from vlm_grpo.envs.pool import UNEQUAL_STARTS, Environments, Fault
from vlm_grpo.rewards.catalog import METHODS, check_method
from vlm_grpo.training.preflight.scan import RowCheck
from vlm_grpo.training.preflight.tally import Row

if TYPE_CHECKING:
    from vlm_grpo.models.encoding import Encoder

_TRIED_ROWS = 4
_REPLY = "I do not know yet."
# The largest crop, which shows whether an episode's crops fit in its token limit.
_ZOOM_REPLY = f"<tool_call>{ZOOM_TOOL} [0, 0, 999999, 999999]</tool_call>"


@dataclass(frozen=True)
class Trial:
    opened: Example
    max_turns: int
    starts: bool
    observation: tuple[Message, ...] | None
    fault: Fault | None


class EnvironmentCheck(RowCheck):
    """With an encoder, this checks only that the model can encode the environments' prompts and observations."""

    def __init__(self, environments: Environments, settings: Settings, encoder: Encoder | None = None) -> None:
        self._environments, self._settings, self._encoder = environments, settings, encoder
        self.openings: list[tuple[Example, int]] = []  # each episode's first prompt, with its length in tokens

    def check(self, row: Row) -> None:
        example = row.example
        self.tally.add("with or without environment")
        if not example.env:
            if (name := example.columns.get("env_class")) and not self._settings.env:
                self.tally.add("unknown environment", str(name), row=row)
            return
        built_in = BUILT_IN.get(self._environments.source_of(example.env))
        if built_in and built_in.needs_rows and not example.answer:
            fix = (
                "Add `answer` or `reward_spec.ground_truth` to the row, or set --answer_key to the answer's field."
            )
            raise example.origin.error("label-unusable", f"The row has no answer, which {example.env} needs.", fix)
        if self._environments.is_zoom(example):
            require_zoom_row(example)
        self.tally.add("environment", example.env, row=row, keep=_TRIED_ROWS)

    def conclusions(self) -> list[Finding]:
        findings: list[Finding] = []
        for name in self.tally.counts("environment"):
            trials = self._try([row.example for row in self.tally.rows("environment", name)])
            findings += _model_findings(trials, self._encoder, self.openings) if self._encoder else _faults(trials)
        return findings if self._encoder else [*findings, *self._single_turn_findings()]

    def _try(self, examples: list[Example]) -> list[Trial]:
        """Start two episodes per row, which must begin identically, and run one turn of the first."""
        opened = self._environments.open([(example, 2, seed) for seed, example in enumerate(examples)])
        firsts = [sessions[0] for _, sessions in opened]
        starts = [not session.fault for session in firsts]
        reply = _ZOOM_REPLY if self._environments.is_zoom(examples[0]) else _REPLY
        self._environments.step(firsts, [reply] * len(firsts))
        seen = [session.observation if session.can_continue else None for session in firsts]
        self._environments.end([session for _, sessions in opened for session in sessions])
        return [
            Trial(example, first.max_turns, started, observation, second.fault or first.fault)
            for (example, (first, second)), started, observation in zip(opened, starts, seen, strict=True)
        ]

    def _single_turn_findings(self) -> Iterator[Finding]:
        for name, count in self.tally.counts("unknown environment").most_common(3):
            origin = self.tally.example("unknown environment", name).origin
            message = (
                f"{count:,} rows have the env_class {excerpt(name)}, which is not registered. "
                "Each of these rows is treated as one turn."
            )
            register = """For episodes, pass --env FILE.py:Class or --env_classes '{"NAME": "FILE.py:Class"}'."""
            fix = did_you_mean(name, [*BUILT_IN, *self._settings.env_classes]) + register
            if file_and_class(name):
                yield Finding(
                    "error",
                    "env-unknown",
                    "A row's env_class may not name a file of code to run.",
                    fix,
                    origin.file,
                    origin.line,
                )
            else:
                yield Finding("note", "env-unknown", message, fix, origin.file, origin.line)
        has_rows = self.tally.count("with or without environment")
        if has_rows and not self.tally.counts("environment") and not self._settings.env:
            for name in filter(self._settings.changed, FOR_EPISODES_ONLY.split()):
                message = f"{name} has no effect: no row has an environment."
                yield Finding("note", "setting-no-effect", message, "Add --env, or remove it.")


def require_zoom_row(example: Example) -> None:
    """Refuses a row on which zoom has nothing to crop, or no answer could earn a reward."""
    origin, method = example.origin, example.method
    if not any(media.kind == "image" for media in example.media):
        raise origin.error("media-count", "The row has no image, which zoom needs.", "Add its image.")
    if unknown := check_method(method):
        raise origin.error(unknown.code, unknown.message, unknown.fix)
    if METHODS[method].function is None:
        message = f"zoom cannot grade with the method {method}."
        fix = f"Choose another --reward_method. To add the judge, pass --reward_funcs {method}."
        raise origin.error("setting-unsupported", message, fix)
    if not METHODS[method].can_grade(example.answer):
        message = f"The answer {excerpt(example.answer)} cannot be graded by {method}."
        raise origin.error("label-unusable", message, f"{method} needs {METHODS[method].label_shape}.")


def _faults(trials: list[Trial]) -> list[Finding]:
    """A fault is an error if no episode starts, or if two episodes of one row start differently.

    Any other fault may be caused by the row and not by the environment.
    """
    faults = [(trial.fault, trial.opened) for trial in trials if trial.fault]
    fatal = [pair for pair in faults if pair[0].problem == UNEQUAL_STARTS]
    if not any(trial.starts for trial in trials):
        fatal = faults
    for fault, example in fatal[:1]:
        message = f"The environment {example.env} cannot be used: {fault.problem.rstrip('.')}."
        return [replace(fault.finding(example), level="error", code="env-broken", message=message)]
    return [fault.finding(example) for fault, example in faults[:1]]


def _model_findings(trials: list[Trial], encoder: Encoder, openings: list[tuple[Example, int]]) -> list[Finding]:
    errors, short = [], []
    started = [trial for trial in trials if trial.starts]
    for trial in started:
        try:
            length = len(encoder.encode(trial.opened))
            openings.append((trial.opened, length))
            if trial.observation is not None:
                turn = len(encoder.encode_observation(trial.opened, trial.observation))
                if (turns := 1 + (encoder.episode_limit - length - 1) // turn) < trial.max_turns:
                    message = (
                        f"With observations of {turn} tokens, at most {turns} of {trial.max_turns} turns fit in "
                        "the "
                        f"{encoder.episode_limit} tokens of an episode."
                    )
                    fix = "Raise --max_episode_length or --pack_max_length, or lower --max_pixels or --max_turns."
                    short.append(trial.opened.origin.warning("episode-too-long", message, fix))
        except InputError as error:
            errors.append(error.findings[0])
    if len(errors) < len(started):
        errors = [replace(finding, level="warning") for finding in errors]
    return errors[:1] + short[:1]
