"""What a built-in reward is given and what it returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reply:
    text: str
    truth: str
    num_tokens: int = 0


@dataclass(frozen=True)
class Grade:
    score: float
    parsed: bool = True  # whether the reply held an answer of the expected kind


UNPARSED = Grade(0.0, parsed=False)
