"""Pairs of replies to a row, of which any reward for the task must prefer the first."""

import re
from dataclasses import dataclass
from decimal import Decimal

from vlm_grpo.rewards.extraction import clean, labelled_choice, listed_letters
from vlm_grpo.rewards.label_kinds import LabelKind, asked_decimals
from vlm_grpo.rewards.unicode import HAN

_OPTIONS = "ABCDEFGHIJK"
_USUAL_DECIMALS = 2


@dataclass(frozen=True)
class Pair:
    better: str
    worse: str


def near_misses(kind: LabelKind, label: str, question: str) -> list[Pair]:
    is_chinese = bool(re.search(f"[{HAN}]", label))
    match kind:
        case LabelKind.YES_NO:
            return [Pair(label, "是或否" if is_chinese else "yes or no")]
        case LabelKind.LETTER:
            letter = str(labelled_choice(label))
            return [Pair(label, f"{letter} or {_option_besides(letter)}"), Pair(label, f"not {letter}")]
        case LabelKind.LETTERS:
            letters = str(listed_letters(label, joined=True)).upper()
            other, join = _option_besides(letters), ("" if label.isalpha() else ", ").join
            return [Pair(join(letters[::-1]), join(letters[:-1] + other)), Pair(label, join(letters + other))]
        case LabelKind.UNROUNDED:
            rounded = _rounded(Decimal(clean(label)), asked_decimals(question))
            return [Pair(rounded, _with_another_digit(rounded))]
        case LabelKind.MATHS if re.search(r"\d", label):
            return [Pair(label, _with_another_digit(label))]
        case LabelKind.SHORT_TEXT:
            return [Pair(label, f"不是{label}" if is_chinese else f"not {label}")]
    return []


def _option_besides(letters: str) -> str:
    return next(option for option in _OPTIONS if option not in letters)


def _rounded(value: Decimal, decimals: int | None) -> str:
    """Unless the question says otherwise, a value below 1 keeps three digits."""
    if decimals is None:
        decimals = _USUAL_DECIMALS - min(0, value.adjusted())
    return f"{value:.{decimals}f}"


def _with_another_digit(text: str) -> str:
    """15 for 5: outside any tolerance, and yet it holds the label."""
    return re.sub(r"(?=\.?\d)", "1", text, count=1)
