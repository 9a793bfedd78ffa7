"""Whether two texts state the same quantity. It can be slow, so it runs in the worker, under a time limit."""

import logging
import re
from functools import lru_cache
from typing import Any

from vlm_grpo.rewards.extraction import boxed_contents
from vlm_grpo.rewards.units import is_code, same_code, units_differ, with_magnitudes_written_out

_FINAL = re.compile(r"(?i)\banswer\b\s*(?:is\b|:)[\s:*]*")
_PROSE = re.compile(r"(?<![\\A-Za-z])(?!(?:sqrt|pi|sin|cos|tan|log|ln|exp)\b)[A-Za-z]{2,}|[\u3400-\u9fff]+|[;\n]")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?")
_SUM = re.compile(r"\s*\d+(?:\s*(?:[-+*×x]|\\times|\\cdot)\s*\d+)+\s*")
_DENIAL = re.compile(r"(?i)(?:\bnot|n't|\bthan|\bat least|\bat most|!=|[<>]=?|[≠≤≥]|\\[lgn]eq?)\s{0,3}\$?-?\d")
_UNITS = re.compile(
    r"(?<=[\d}])\s{0,3}(?:square )?(?:degrees?|dollars?|cents?|units?|ways|points?|feet|ft|inch(?:es)?|"
    r"miles?|mph|km|cm|mm|meters?|hours?|minutes?|seconds?|days?|pounds?|grams?|students?|digits?|edges?)$"
)


def same_quantity(answer: str, truth: str) -> bool:
    claim = single_claim(answer, truth)
    if claim is None or units_differ(claim, truth):
        return False
    truth = _plain((boxed_contents(truth) or [truth])[-1])
    if claim.replace(" ", "") == truth.replace(" ", ""):
        return bool(claim)
    if is_code(truth):
        return same_code(claim, truth)
    if _NUMBER.fullmatch(claim) and _NUMBER.fullmatch(truth) and float(claim) == float(truth):
        return float(claim) < 2**53  # past that, equal floats can be different integers
    if _NUMBER.fullmatch(truth) and any(_SUM.fullmatch(part.rpartition("=")[2]) for part in _expressions(claim)):
        return False  # repeating "2 + 3" does not answer it
    from math_verify import verify

    return bool(verify(_parse(truth), _parse(claim), timeout_seconds=None))


def same_answer(answer: str, truth: str) -> bool:
    """For labels that are mathematics, a letter or a word."""
    if single_claim(answer, truth) is None or units_differ(answer, truth):
        return False
    if normalised(answer).lower() == normalised(truth).lower() and "=" not in truth:
        return bool(normalised(truth))
    return same_quantity(answer, truth)


def normalised(text: str) -> str:
    """The usual spellings of a MATH answer as one string: what follows the last `=`, without dressing or units."""
    text = (boxed_contents(text) or [text])[-1].rpartition("=")[2].strip().rstrip(".")
    text = re.sub(r"\\(?:text|textbf|mathrm|overline)\{([^{}]*)\}", r" \1 ", text)
    text = re.sub(r"\^\{?\\circ\}?|°|\\left|\\right|\\[$!,; ]|\$", "", text).strip()
    text = _UNITS.sub("", re.sub(r"^(?:an?|the) (?=\w)", "", text))
    text = re.sub(r"\s", "", re.sub(r"\\[dt]frac", r"\\frac", text))
    text = re.sub(r"\\sqrt(\w)", r"\\sqrt{\1}", re.sub(r"\\frac(\w)(\w)", r"\\frac{\1}{\2}", text))
    return text.replace(",", "") if re.fullmatch(r"-?\d{1,3}(?:,\d{3})+", text) else text


def warm_up() -> None:
    """Load SymPy and the LaTeX parser, which takes longer than a reply's time limit should."""
    # It warns that its own signal-based limit is off; ours kills the process instead.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    same_quantity(r"\frac{1}{2}", "0.5")


def single_claim(answer: str, truth: str) -> str | None:
    """The part of the answer to grade, or None when it offers more values than the truth has."""
    if boxes := boxed_contents(answer):
        if len(set(boxes)) > 1:
            return None
        answer = boxes[0]
    claim = _plain(_FINAL.split(answer)[-1].strip().rstrip(".").strip("* "))
    if _DENIAL.search(claim) and not _DENIAL.search(truth):
        return None
    return claim if len(_expressions(claim)) <= max(1, len(_expressions(truth)), truth.count(", ") + 1) else None


def _plain(text: str) -> str:
    text = re.sub(r"(?<=\d) (?:is|equals) (?=-?\d)", " = ", with_magnitudes_written_out(text))
    text = re.sub(r"\bthe \d{1,9}(?:st|nd|rd|th) (?=\w)", "the ", text)
    text = re.sub(r"(?<=\bor )(?:zero|one|two|three|four|five|six|seven|eight|nine|ten)\b", "0.0", text)
    return re.sub(r"√(\d+)", r"\\sqrt{\1}", text)


def _expressions(text: str) -> set[str]:
    """The runs of mathematics between words."""
    text = re.sub(r"\\(?:begin|end)\{\w+\}|(?<=[A-Za-z}])\^\{?[23]\}?(?!\d)", "", text)
    text = re.sub(r",(?=\s?[A-Za-z]\s?=)", ";", text)
    pieces = _PROSE.split(re.sub(r"(?<=[\d$]) +(?=\$|\d+(?![\d/]))", ";", text))
    return {piece.strip(" ,.$") for piece in pieces if re.search(r"\d", piece)}


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    from math_verify import parse

    # Without delimiters math_verify would read `2\sqrt{3}` and `2x+1` as 2 and 1.
    is_bare_formula = (
        "$" not in text and "\\(" not in text and not _PROSE.search(re.sub(r"\\\w+\{.*?\}", "", text))
    )
    return parse(f"${text}$" if is_bare_formula else text, parsing_timeout=None)
