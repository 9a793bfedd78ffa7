"""The demo's reward file. It accepts a count in any wording, so the model gains nothing by learning a format."""

import re
from typing import Any

_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def stated_count(text: str) -> int | None:
    match = re.search(rf"[0-9]+|\b(?:{'|'.join(_WORDS)})\b", text.lower())
    if match is None:
        return None
    return _WORDS.index(match[0]) if match[0] in _WORDS else int(match[0])


def right_count(completions: list[list[dict[str, str]]], solution: list[str], **_: Any) -> list[float]:
    pairs = zip(completions, solution, strict=True)
    return [float(stated_count(reply[0]["content"]) == stated_count(truth)) for reply, truth in pairs]
