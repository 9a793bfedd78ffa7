"""What an outside engine, such as vLLM, has to do: continue token sequences by one turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image
from torch import Tensor

from vlm_grpo.models.encoding import Prompt


@dataclass(frozen=True)
class Context:
    prompt: Prompt
    count: int
    # With the sample's number, this seeds each turn. None decodes greedily.
    seed: tuple[int, ...] | None
    max_tokens: int
    # An episode's tokens after the prompt, as the learner sees them: placeholders are expanded.
    history: tuple[int, ...] = ()
    history_images: tuple[Image.Image, ...] = ()  # as the processor gets them


@dataclass(frozen=True)
class Turn:
    token_ids: list[int]  # with the end token, if it finished
    logprobs: list[float]
    finished: bool
    # With routing replay: [the context and all new tokens but the last, MoE layers, experts a token].
    experts: Tensor | None = None


class TurnEngine(Protocol):
    def generate(self, contexts: Sequence[Context]) -> list[list[Turn]]:
        """`count` turns for each context."""
