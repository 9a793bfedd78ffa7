"""The input and the result of a built-in reward."""

from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.data.boxes import Syntax, View


@dataclass(frozen=True)
class Reply:
    text: str
    truth: str
    num_tokens: int = 0
    view: View = field(default_factory=View)
    box_syntax: Syntax = "json"
    # Whether the prompt asks for <answer> tags. Box rewards require the tags only if it does.
    tags_asked: bool = True
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Grade:
    score: float
    parsed: bool = True  # whether the reply held an answer of the expected kind
    parts: dict[str, float] = field(default_factory=dict)  # the components, if the reward blends several

    @property
    def accuracy(self) -> float:
        """The part of the score that measures whether the answer is correct."""
        return self.parts.get("accuracy", self.score)


UNPARSED = Grade(0.0, parsed=False)
