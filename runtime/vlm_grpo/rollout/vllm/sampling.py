"""Turns from vLLM, drawn from the learner's distribution and checked against what the learner will see."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import RunError
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.routing import routers_of
from vlm_grpo.rollout.turns import Context, Turn
from vlm_grpo.rollout.vllm.availability import VIDEO_FIX, video_obstacle
from vlm_grpo.rollout.vllm.backend import Answer, Backend, Choice, Query
from vlm_grpo.rollout.vllm.prompts import Placeholders
from vlm_grpo.rollout.vllm.weights import Weights, stale_weights

_MASKED = -1e9  # JSON has no infinity
# transformers may join the character before Qwen3-VL's first timestamp with its "<", and vLLM never does.
_BEFORE_A_VIDEO = "For Qwen3-VL and Qwen3.5, put each <video> first in its message, or after a line break."


class VllmTurns:
    def __init__(
        self, backend: Backend, weights: Weights, policy: Policy, encoder: Encoder, settings: Settings
    ) -> None:
        self._backend, self._weights, self._encoder, self._settings = backend, weights, encoder, settings
        self._distribution = policy.distribution
        self._placeholders = Placeholders(encoder)
        self._expert_layers = _expert_layers(policy.model) if settings.routing_replay else None

    def generate(self, contexts: Sequence[Context]) -> list[list[Turn]]:
        prompts = {id(context.prompt): context.prompt for context in contexts}
        openings = {key: self._opening(prompt) for key, prompt in prompts.items()}
        answers = self._backend.run([self._query(openings[id(context.prompt)], context) for context in contexts])
        return [self._turns(context, answer) for context, answer in zip(contexts, answers, strict=True)]

    def _opening(self, prompt: Prompt) -> Query:
        example = prompt.example
        has_video = any(media.kind == "video" for media in example.media)
        if has_video and (obstacle := video_obstacle(self._settings.rollout, self._encoder.adapter)):
            raise example.origin.error("media-unsupported", f"The row has a video, and {obstacle}.", VIDEO_FIX)
        identity = prompt.token_ids.numpy().tobytes() + "".join(media.key for media in prompt.media).encode()
        images, videos = self._encoder.images_of(example), self._encoder.videos_of(example)
        session = hashlib.sha256(identity).hexdigest()[:32]
        return Query(self._placeholders.in_prompt(prompt), images, {}, session, example.origin, videos)

    def _query(self, opening: Query, context: Context) -> Query:
        return replace(
            opening,
            token_ids=opening.token_ids + self._placeholders.in_history(context.history, context.history_images),
            images=[*opening.images, *context.history_images],
            sampling=self._sampling(context),
        )

    def _sampling(self, context: Context) -> dict[str, Any]:
        settings, distribution = self._settings, self._distribution
        always = {
            "max_tokens": context.max_tokens,
            "min_tokens": min(distribution.min_length, context.max_tokens),
            "stop_token_ids": list(distribution.end_ids),
            "ignore_eos": True,  # our list is the only one
            "logit_bias": dict.fromkeys(distribution.placeholder_ids, _MASKED),
            "repetition_penalty": settings.repetition_penalty,
            "logprobs": 0,
            "detokenize": False,
        }
        if context.seed is None:
            return always | {"temperature": 0.0}
        return always | {
            "n": context.count,
            # vLLM adds the sample's number, and the sum must fit in 63 bits.
            "seed": int(np.random.default_rng(context.seed).integers(2**62)),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": max(0, settings.top_k or 0),
            "min_p": settings.min_p or 0.0,
        }

    def _turns(self, context: Context, answer: Answer) -> list[Turn]:
        expected = [*context.prompt.token_ids.tolist(), *context.history]
        if answer.prompt_ids != expected:
            pairs = enumerate(zip([*answer.prompt_ids, None], [*expected, None], strict=False))
            message = (
                f"vLLM made {len(answer.prompt_ids)} tokens of this prompt and the learner {len(expected)}; "
                f"they part at token {next(index for index, (theirs, ours) in pairs if theirs != ours)}."
            )
            has_video = any(media.kind == "video" for media in context.prompt.example.media)
            fix = f"{self._backend.prompt_fix} {_BEFORE_A_VIDEO}" if has_video else self._backend.prompt_fix
            raise _row_error(context, "vllm-prompt-mismatch", message, fix)
        choices = answer.choices if context.seed is not None else answer.choices * context.count
        return [self._turn(context, choice, len(expected)) for choice in choices]

    def _turn(self, context: Context, choice: Choice, context_length: int) -> Turn:
        if choice.versions != {self._weights.label}:
            found = ", ".join(sorted(choice.versions)) or "none"
            raise stale_weights(f"a reply came from version {found}, and the learner is at {self._weights.label}")
        # A server writes -9999 for what is not finite.
        if not all(math.isfinite(logprob) and logprob > -9999 for logprob in choice.logprobs):
            message = "vLLM's logits for this row are not finite, so the weights have diverged or are broken."
            fix = "Resume from an earlier checkpoint with a lower --learning_rate."
            raise _row_error(context, "non-finite", message, fix)
        length, finished = len(choice.token_ids), choice.token_ids[-1] in self._distribution.end_ids
        if not finished and length < context.max_tokens:
            message = (
                f"vLLM cut a reply off after {length} tokens: {context_length + context.max_tokens} are needed."
            )
            raise _row_error(context, "vllm-context-short", message, self._backend.length_fix)
        return Turn(list(choice.token_ids), list(choice.logprobs), finished, self._experts(choice, context_length))

    def _experts(self, choice: Choice, context_length: int) -> Tensor | None:
        if self._expert_layers is None:
            return None
        needed = context_length + len(choice.token_ids) - 1
        if choice.experts is None or len(choice.experts) < needed:
            message = "routing_replay needs the experts of every token, and this vLLM does not return them."
            raise RunError("setting-unsupported", message, "Remove --routing_replay, or use --rollout builtin.")
        return torch.from_numpy(choice.experts[:needed, self._expert_layers].astype(np.int16))


def _expert_layers(model: Any) -> list[int]:
    """vLLM has a row for dense layers too."""
    routers = routers_of(model)
    names = [name for name, module in model.named_modules() if module in routers]
    return [next(int(part) for part in name.split(".") if part.isdigit()) for name in names]


def _row_error(context: Context, code: str, message: str, fix: str) -> RunError:
    origin = context.prompt.example.origin
    return RunError(code, message, fix, origin.file, origin.line)
