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
class VllmPrompt:
    token_ids: list[int]  # one placeholder per image, which vLLM expands
    images: list[Image.Image]
    sampling: dict[str, Any]  # the fields of vllm.SamplingParams
    session: str  # equal for all turns of a group
    origin: Origin
    videos: Sequence[Video] = ()


@dataclass(frozen=True)
class VllmCompletion:
    token_ids: list[int]
    logprobs: list[float]
    labels: list[str]  # for each token, the label of the weights that sampled it
    experts: NDArray[Any] | None  # [all tokens but the last, all layers, experts per token]


@dataclass(frozen=True)
class VllmOutput:
    prompt_ids: list[int]
    choices: list[VllmCompletion]


class Backend(Protocol):
    dtype: torch.dtype
    # What to do when vLLM expands a prompt differently, and when its context is too short.
    prompt_fix: str
    length_fix: str

    def ready(self, version: int) -> AbstractContextManager[None]:
        """All ranks enter together. Inside, vLLM holds the learner's weights."""

    def sampling_batch(self) -> AbstractContextManager[None]:
        """Entered inside `ready`, around one batch. Ranks may call `run` different numbers of times in it."""

    def run(self, queries: Sequence[VllmPrompt]) -> list[VllmOutput]: ...
