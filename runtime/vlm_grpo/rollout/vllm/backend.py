"""What passes between the trainer and vLLM, wherever vLLM runs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from PIL import Image

from vlm_grpo.data.example import Origin
from vlm_grpo.data.videos import Video


@dataclass(frozen=True)
class Query:
    token_ids: list[int]  # one placeholder an image, which vLLM expands
    images: list[Image.Image]
    sampling: dict[str, Any]  # the fields of vllm.SamplingParams
    session: str  # equal for all turns of a group
    origin: Origin
    videos: Sequence[Video] = ()


@dataclass(frozen=True)
class Choice:
    token_ids: list[int]
    logprobs: list[float]
    versions: set[str]  # the labels of the weights that sampled it
    experts: NDArray[Any] | None  # [all tokens but the last, all layers, experts a token]


@dataclass(frozen=True)
class Answer:
    prompt_ids: list[int]
    choices: list[Choice]


class Backend(Protocol):
    dtype: torch.dtype
    # What to do when vLLM expands a prompt differently, and when its context is too short.
    prompt_fix: str
    length_fix: str

    def ready(self, version: int) -> AbstractContextManager[None]:
        """All ranks enter together. Inside, vLLM holds the learner's weights."""

    def answering(self) -> AbstractContextManager[None]:
        """Inside `ready`, around one batch, in which ranks may call `run` unequally often."""

    def run(self, queries: Sequence[Query]) -> list[Answer]: ...
