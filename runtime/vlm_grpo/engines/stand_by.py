"""The passes that a rank runs when it has none of its own to run."""

import io
from functools import cache

import torch
from PIL import Image
from torch import Tensor

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.example import Media
from vlm_grpo.engines.base import Pass
from vlm_grpo.learner.logprobs import completion_logprobs
from vlm_grpo.models.encoding import Encoder, Prompt, probe
from vlm_grpo.models.policy import Policy
from vlm_grpo.rollout.group import Completion, Group


class StandBy:
    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        self._encoder, self._settings = encoder, settings
        self._prompt = cache(self._encode)

    def zero_loss(self, policy: Policy, kind: Pass) -> Tensor:
        """Reaches the same weights as a real pass of that kind."""
        prompt = self._prompt(kind != Pass.LANGUAGE)
        if kind == Pass.VISION:
            return torch.stack([part.float().sum() for part in policy.features.encode(prompt.media[0])]).sum() * 0
        masked = {*policy.distribution.end_ids, *policy.distribution.placeholder_ids}
        token = min(set(range(len(masked) + 1)) - masked)
        group = Group(prompt, [Completion([token] * 2, [True] * 2, [0.0] * 2, False, 0)])
        return completion_logprobs(policy, [group], policy.features.encode, chunk_size=2).sum() * 0

    def _encode(self, with_image: bool) -> Prompt:
        unlimited = self._settings.model_copy(update={"max_prompt_length": None, "pack_max_length": None})
        encoder = Encoder(unlimited, self._encoder.adapter, self._encoder.processor)
        file = io.BytesIO()
        Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 20).save(file, "png")
        return encoder.encode(probe(Media(file.getvalue()), "?") if with_image else probe("?"))
