"""The built-in sampler."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from vlm_grpo.config.schema import Settings
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.packing import PackedRow, Segment
from vlm_grpo.models.policy import Policy
from vlm_grpo.rollout.decode_cache import DecodeCache, PromptRecorder
from vlm_grpo.rollout.drawing import Draws, Request
from vlm_grpo.rollout.expert_trail import ExpertTrail
from vlm_grpo.rollout.group import Group
from vlm_grpo.rollout.thin_products import ThinProducts

_PREFILL_TOKENS = 4096  # short prompts are prefilled together, up to this many tokens


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]: ...


class BuiltinSampler:
    def __init__(
        self, policy: Policy, encoder: Encoder, settings: Settings, stop: StopRequest | None = None
    ) -> None:
        self._policy = policy
        self._encoder = encoder
        self._settings = settings
        self._stop = stop or StopRequest()
        self._distribution = replace(policy.distribution, temperature=settings.temperature)
        self._routing = policy.routing if settings.routing_replay else None

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]:
        budget = self._settings.sampling_batch_size if self._policy.shares_prompt else 0
        groups = []
        for span in _spans([request.count for request in requests], budget):
            batch = requests[span]
            draws = Draws(batch, self._distribution, self._settings, policy_version)
            trail = ExpertTrail(self._routing)
            with self._routing.recording() if self._routing else nullcontext():
                if self._policy.shares_prompt:
                    self._decode_shared(batch, draws, trail)
                else:
                    self._decode_plain(batch[0], draws, trail)
            for completion in draws.completions:
                body = completion.token_ids[:-1] if completion.finished else completion.token_ids
                completion.text = self._encoder.reply_text(body)
            completions = iter(draws.completions)
            groups += [
                Group(request.prompt, list(itertools.islice(completions, request.count))) for request in batch
            ]
            trail.attach(groups[-len(batch) :])
        return groups

    def _decode_shared(self, requests: Sequence[Request], draws: Draws, trail: ExpertTrail) -> None:
        policy = self._policy
        segments = [policy.segment(request.prompt) for request in requests]
        counts = [request.count for request in requests]
        recorder = PromptRecorder()
        repeats = torch.tensor(counts, device=policy.device)
        logits = policy.head(self._prefill(requests, segments, recorder, trail)).repeat_interleave(repeats, dim=0)
        positions = repeats.new_tensor([int(s.prompt_positions.max()) for s in segments]).repeat_interleave(
            repeats
        )
        axes = segments[0].prompt_positions.shape[:-1]
        cache = DecodeCache(recorder, counts, self._settings.max_completion_length)
        is_fp32_on_cpu = policy.device.type == "cpu" and policy.model.dtype == torch.float32
        while True:
            self._stop.check()
            tokens = draws.draw(logits, cache.sequences)
            rows = cache.keep([not draws.is_done(sequence) for sequence in cache.sequences])
            if not rows:
                return
            positions = positions[rows] + 1
            cache.advance()
            step = {"input_ids": tokens[rows, None], "position_ids": positions[:, None].expand(*axes, -1, -1)}
            with ThinProducts() if is_fp32_on_cpu else nullcontext():
                states = policy.adapter.head_inputs(policy.model, 1, **step, attention_plan=cache)
                logits = policy.head(states[:, 0])
            trail.after_step(cache.sequences)

    def _prefill(
        self,
        requests: Sequence[Request],
        segments: Sequence[Segment],
        recorder: PromptRecorder,
        trail: ExpertTrail,
    ) -> Tensor:
        """Run each prompt once, and return the head's input at its last token."""
        last_states = []
        for span in _spans([len(request.prompt) for request in requests], _PREFILL_TOKENS):
            prompts = [request.prompt for request in requests[span]]
            for media in (media for prompt in prompts for media in prompt.media):
                self._stop.check()
                self._policy.features.get(media)
            self._stop.check()
            row = recorder.row = PackedRow(segments[span], self._policy.device)
            states = self._policy.run_packed(row, prompts, self._policy.features.get, recorder)
            trail.after_prefill([len(prompt) for prompt in prompts])
            last_states.append(states[row.prompt_ends])
        return torch.cat(last_states)

    def _decode_plain(self, request: Request, draws: Draws, trail: ExpertTrail) -> None:
        """transformers' generate runs the model, and is handed our own draw as its only choice."""
        policy, end_ids = self._policy, self._policy.distribution.end_ids

        def force_our_draw(input_ids: Tensor, logits: Tensor) -> Tensor:
            self._stop.check()
            if input_ids.shape[1] == len(request.prompt):
                trail.after_prefill([len(request.prompt)])
            else:
                trail.after_step(range(request.count))
            live = [sequence for sequence in range(request.count) if not draws.is_done(sequence)]
            tokens = torch.full((request.count,), end_ids[0], device=logits.device)
            if live:
                tokens[live] = draws.draw(logits[live], live)
            return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0.0)

        no_tails = torch.empty(request.count, 0, dtype=torch.long)
        # generate fills whatever it is not told from the model's own config, so that one steps aside.
        original = policy.model.generation_config
        policy.model.generation_config = GenerationConfig(
            do_sample=False,
            use_cache=True,
            max_new_tokens=self._settings.max_completion_length,
            eos_token_id=list(end_ids),
            pad_token_id=end_ids[0],
        )
        try:
            inputs = policy.plain_inputs(request.prompt, no_tails, policy.features.get)
            policy.model.generate(**inputs, logits_processor=LogitsProcessorList([force_our_draw]))
        finally:
            policy.model.generation_config = original


def _spans(sizes: Sequence[int], budget: int) -> Iterator[slice]:
    """Consecutive runs that fit the budget; an item that is too large stands alone."""
    start, total = 0, 0
    for index, size in enumerate(sizes):
        if index > start and total + size > budget:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))
