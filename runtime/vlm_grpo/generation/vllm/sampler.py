"""Samples turns on vLLM from the learner's distribution, and checks them against what the learner will see."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.core.findings import RunError
from vlm_grpo.generation.sampler import (
    Request,
    SampledTurn,
)
from vlm_grpo.generation.vllm.availability import VIDEO_FIX, video_obstacle
from vlm_grpo.generation.vllm.backend import Backend, VllmCompletion, VllmOutput, VllmPrompt
from vlm_grpo.generation.vllm.prompts import Placeholders
from vlm_grpo.generation.vllm.weights import Weights, stale_weights
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.routing import routers_of

_MASKED = -1e9  # JSON has no infinity
# transformers may join the character before Qwen3-VL's first timestamp with its "<", and vLLM never does.
_BEFORE_A_VIDEO = "For Qwen3-VL and Qwen3.5, put each <video> first in its message, or after a line break."


class VllmTurns:
    def __init__(
        self, backend: Backend, weights: Weights, policy: Policy, encoder: Encoder, config: SamplingConfig
    ) -> None:
        self._backend, self._weights, self._encoder, self._config = backend, weights, encoder, config
        self._distribution = policy.distribution
        self._placeholders = Placeholders(encoder)
        self._openings = WeakIdKeyDictionary()  # of the episodes' prompts, which every turn needs again
        self._expert_layers = _expert_layers(policy.model) if config.routing_replay else None

    def generate(self, requests: Sequence[Request]) -> list[list[SampledTurn]]:
        return self.prepare(requests)()

    def prepare(self, requests: Sequence[Request]) -> Callable[[], list[list[SampledTurn]]]:
        prompts = {id(request.prompt): request.prompt for request in requests}
        openings = {key: self._openings.get(prompt) or self._opening(prompt) for key, prompt in prompts.items()}
        for key, prompt in prompts.items():
            if prompt.example.env:
                self._openings[prompt] = openings[key]
        queries = [self._query(openings[id(request.prompt)], request) for request in requests]

        def generate() -> list[list[SampledTurn]]:
            oldest = self._weights.arrived_version
            answers = self._backend.run(queries)
            versions = self._weights.versions_since(oldest)
            return [self._turns(*pair, versions) for pair in zip(requests, answers, strict=True)]

        return generate

    def _opening(self, prompt: Prompt) -> VllmPrompt:
        example = prompt.example
        has_video = any(media.kind == "video" for media in example.media)
        if has_video and (obstacle := video_obstacle(self._config.sampler, self._encoder.family)):
            raise example.origin.error("media-unsupported", f"The row has a video, and {obstacle}.", VIDEO_FIX)
        identity = prompt.token_ids.numpy().tobytes() + "".join(media.key for media in prompt.media).encode()
        images, videos = self._encoder.images_of(example), self._encoder.videos_of(example)
        session = hashlib.sha256(identity).hexdigest()[:32]
        return VllmPrompt(self._placeholders.in_prompt(prompt), images, {}, session, example.origin, videos)

    def _query(self, opening: VllmPrompt, request: Request) -> VllmPrompt:
        return replace(
            opening,
            token_ids=opening.token_ids + self._placeholders.in_history(request.history, request.history_images),
            images=[*opening.images, *request.history_images],
            sampling=self._sampling(request),
        )

    def _max_tokens(self, request: Request) -> int:
        return self._config.max_completion_length if request.max_tokens is None else request.max_tokens

    def _sampling(self, request: Request) -> dict[str, Any]:
        config, distribution = self._config, self._distribution
        always = {
            "max_tokens": self._max_tokens(request),
            "min_tokens": min(distribution.min_length, self._max_tokens(request)),
            "stop_token_ids": list(distribution.end_ids),
            "ignore_eos": True,  # only stop_token_ids may end a reply
            "logit_bias": dict.fromkeys(distribution.placeholder_ids, _MASKED),
            "repetition_penalty": config.repetition_penalty,
            "logprobs": 0,
            "detokenize": False,
        }
        if request.seed is None:
            return always | {"temperature": 0.0}
        return always | {
            "n": request.count,
            # vLLM adds the sample's number, and the sum must fit in 63 bits.
            "seed": int(np.random.default_rng(request.seed).integers(2**62)),
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_k": max(0, config.top_k or 0),
            "min_p": config.min_p or 0.0,
        }

    def _turns(self, request: Request, answer: VllmOutput, versions: Mapping[str, int]) -> list[SampledTurn]:
        expected = [*request.prompt.token_ids.tolist(), *request.history]
        if answer.prompt_ids != expected:
            pairs = enumerate(zip([*answer.prompt_ids, None], [*expected, None], strict=False))
            message = (
                f"This prompt has {len(answer.prompt_ids)} tokens in vLLM and {len(expected)} in the learner. "
                f"They first differ at token {next(index for index, (theirs, ours) in pairs if theirs != ours)}."
            )
            has_video = any(media.kind == "video" for media in request.prompt.example.media)
            fix = f"{self._backend.prompt_fix} {_BEFORE_A_VIDEO}" if has_video else self._backend.prompt_fix
            raise _row_error(request, "vllm-prompt-mismatch", message, fix)
        choices = answer.choices if request.seed is not None else answer.choices * request.count
        return [self._turn(request, choice, len(expected), versions) for choice in choices]

    def _turn(
        self, request: Request, choice: VllmCompletion, context_length: int, versions: Mapping[str, int]
    ) -> SampledTurn:
        if len(choice.labels) != len(choice.token_ids) or not set(choice.labels) <= versions.keys():
            found = ", ".join(sorted(set(choice.labels))) or "none"
            raise stale_weights(f"a reply came from version {found}, and the learner is at {self._weights.label}")
        # A server returns -9999 for a log-prob that is not finite.
        if not all(math.isfinite(logprob) and logprob > -9999 for logprob in choice.logprobs):
            message = "vLLM's logits for this row are not finite, so the weights have diverged or are broken."
            fix = "Resume from an earlier checkpoint with a lower --learning_rate."
            raise _row_error(request, "non-finite", message, fix)
        length, finished = len(choice.token_ids), choice.token_ids[-1] in self._distribution.end_ids
        if not finished and length < self._max_tokens(request):
            needed = context_length + self._max_tokens(request)
            message = (
                f"vLLM cut a reply off after {length} tokens, because its context is too short. The prompt and "
                f"reply need {needed} tokens."
            )
            raise _row_error(request, "vllm-context-short", message, self._backend.length_fix)
        by_token = [versions[label] for label in choice.labels] if self._weights.is_asynchronous else None
        experts = self._experts(choice, context_length)
        return SampledTurn(list(choice.token_ids), list(choice.logprobs), finished, experts, by_token)

    def _experts(self, choice: VllmCompletion, context_length: int) -> Tensor | None:
        if self._expert_layers is None:
            return None
        needed = context_length + len(choice.token_ids) - 1
        if choice.experts is None or len(choice.experts) < needed:
            message = "routing_replay needs the experts of every token, and this vLLM does not return them."
            raise RunError("setting-unsupported", message, "Remove --routing_replay, or use --rollout builtin.")
        return torch.from_numpy(choice.experts[:needed, self._expert_layers].astype(np.int16))


def _expert_layers(model: Any) -> list[int]:
    """The indices of the MoE layers. vLLM's routed experts also have a row for each dense layer."""
    routers = routers_of(model)
    names = [name for name, module in model.named_modules() if module in routers]
    return [next(int(part) for part in name.split(".") if part.isdigit()) for name in names]


def _row_error(request: Request, code: str, message: str, fix: str) -> RunError:
    origin = request.prompt.example.origin
    return RunError(code, message, fix, origin.file, origin.line)
