"""Findings (errors, warnings and notes for the user) and the exceptions that carry them. Standard library only."""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Level = Literal["error", "warning", "note"]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Finding:
    level: Level
    code: str
    message: str
    fix: str
    file: str | None = None
    line: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.line else f"{self.file}: " if self.file else ""
        fix = f"\n  fix: {self.fix}" if self.fix else ""
        return printable(f"{self.level} [{self.code}] {place}{self.message}{fix}")


class Failure(Exception):
    """A failure whose cause is known. Commands print its findings, without a traceback."""

    exit_status = 1

    def __init__(
        self, code: str, message: str, fix: str, file: str | None = None, line: int | None = None
    ) -> None:
        super().__init__(code, message, fix, file, line)
        self.findings = [Finding("error", code, message, fix, file, line)]

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class RunError(Failure):
    """The run started and cannot continue."""


class InputError(Failure):
    """A setting or file is wrong."""

    exit_status = 2


class MissingDependency(Failure):
    exit_status = 3


def raise_errors(findings: Iterable[Finding]) -> None:
    """If any findings are errors, raise one InputError that holds all of those errors."""
    errors = [finding for finding in findings if finding.level == "error"]
    if errors:
        first = errors[0]
        failure = InputError(first.code, first.message, first.fix, first.file, first.line)
        failure.findings = errors
        raise failure


def warn(finding: Finding) -> None:
    """Report a finding as a Python warning, for code that has no console."""
    warnings.warn(str(finding), stacklevel=2)


def printable(text: str) -> str:
    """Escape control characters, so that text from data cannot send commands to the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def excerpt(value: object, limit: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def describe(error: BaseException, limit: int = 500) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:limit]


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Return "Did you mean X? " if exactly one known name X is a likely match for `name`, and "" otherwise."""
    words, others = _words(name), {other: _words(other) for other in known}
    similarity = {
        other: _similarity(name, other) for other, theirs in others.items() if _is_misspelling(words, theirs)
    }
    matches = [other for other, value in similarity.items() if value == max(similarity.values())]
    matches = matches or [other for other, theirs in others.items() if _lacks_an_inner_word(words, theirs)]
    return f"Did you mean {prefix}{matches[0]}? " if len(matches) == 1 else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name[:200].lower())


def _similarity(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


def _is_misspelling(words: list[str], others: list[str]) -> bool:
    """Compare word by word, because names that share only some words (peft_config, env_config) are unrelated."""
    if "".join(words) == "".join(others) or sorted(words) == sorted(others):
        return True
    return len(words) == len(others) and all(
        sorted(word) == sorted(other) or (len(word) > 2 and other.startswith(word)) or _is_close(word, other)
        for word, other in zip(words, others, strict=True)
    )


def _is_close(word: str, other: str) -> bool:
    """Require a closer match if the words start differently, because the start of a word is seldom mistyped.

    For example, "rate" matches "ratio", but "lora" matches neither "dora" nor "rslora".
    """
    return _similarity(word, other) >= (0.65 if word[:3] == other[:3] else 0.75 if word[0] == other[0] else 0.85)


def _lacks_an_inner_word(words: list[str], others: list[str]) -> bool:
    return any(words == others[:place] + others[place + 1 :] for place in range(1, len(others) - 1))


@dataclass(frozen=True)
class Outcome:
    text: str = ""
    fields: dict[str, Any] = field(default_factory=dict)  # what --json prints instead of the text
    status: int = 0
