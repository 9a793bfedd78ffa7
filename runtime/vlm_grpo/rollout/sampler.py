"""The built-in sampler."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol

import torch

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import Finding, warn
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.policy import Policy
from vlm_grpo.rollout.decode_cache import DecodeCache, PromptRecorder
from vlm_grpo.rollout.decoding import Decoder, spans
from vlm_grpo.rollout.drawing import Draws, Request
from vlm_grpo.rollout.episode_decoding import CarriedTurns, PlainTurns
from vlm_grpo.rollout.expert_trail import ExpertTrail
from vlm_grpo.rollout.group import Group
from vlm_grpo.rollout.plays import Advance, Play, turn_requests
from vlm_grpo.rollout.replaying import replayer_for
from vlm_grpo.rollout.turns import Turn


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]: ...

    def play(self, parties: Sequence[Sequence[Play]], advance: Advance) -> None:
        """Sample turns until `advance` returns no play. A party is the plays of one group."""


class BuiltinSampler:
    def __init__(
        self,
        policy: Policy,
        encoder: Encoder,
        settings: Settings,
        stop: StopRequest | None = None,
        report: Callable[[Finding], None] = warn,
        on_shards: bool = False,
    ) -> None:
        self._policy = policy
        self._encoder = encoder
        self._settings = settings
        self._distribution = replace(policy.distribution, temperature=settings.temperature)
        self._routing = policy.routing if settings.routing_replay else None
        # Shards agree on each pass through the host, and routed experts are recorded there.
        needs_host = on_shards or self._routing is not None
        replayer = replayer_for(policy.device, report) if settings.replay_decoding and not needs_host else None
        self._decoder = Decoder(policy, stop or StopRequest(), settings.max_completion_length, report, replayer)

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]:
        budget = self._settings.sampling_batch_size if self._policy.shares_prompt else 0
        groups = []
        for span in spans([request.count for request in requests], budget):
            batch = requests[span]
            draws = Draws(batch, self._distribution, self._settings, policy_version)
            trail = ExpertTrail(self._routing)
            with self._routing.recording() if self._routing else nullcontext():
                if self._policy.shares_prompt:
                    self._decode_shared(batch, draws, trail)
                else:
                    self._decode_plain(batch[0], draws, trail)
            for completion in draws.completions:
                completion.text = self._encoder.reply_text(completion.token_ids)
            completions = iter(draws.completions)
            groups += [
                Group(request.prompt, list(itertools.islice(completions, request.count))) for request in batch
            ]
            trail.attach(groups[-len(batch) :])
        return groups

    @torch.no_grad()
    def play(self, parties: Sequence[Sequence[Play]], advance: Advance) -> None:
        shared = self._policy.shares_prompt
        for span in spans([len(party) for party in parties], self._settings.sampling_batch_size if shared else 0):
            live, trail = [play for party in parties[span] for play in party], ExpertTrail(self._routing)
            with self._routing.recording() if self._routing else nullcontext():
                turns = (CarriedTurns if shared else PlainTurns)(self._decoder, parties[span], trail)
                while live:
                    requests = [request for _, request in turn_requests(live)]
                    draws = Draws(requests, self._distribution, self._settings, live[0].completion.policy_version)
                    turns.take(live, draws)
                    drawn = [Turn(one.token_ids, one.sampler_logprobs, one.finished) for one in draws.completions]
                    live = advance(live, drawn)
            trail.attach([party[0].group for party in parties[span]])

    def _decode_shared(self, requests: Sequence[Request], draws: Draws, trail: ExpertTrail) -> None:
        policy, prompts = self._policy, [request.prompt for request in requests]
        segments = [policy.segment(prompt) for prompt in prompts]
        counts = [request.count for request in requests]
        recorder = PromptRecorder()
        repeats = torch.tensor(counts, device=policy.device)
        states = self._decoder.prefill(prompts, segments, recorder, trail)
        logits = policy.head(states).repeat_interleave(repeats, dim=0)
        positions = repeats.new_tensor([int(s.prompt_positions.max()) for s in segments]).repeat_interleave(
            repeats
        )
        axes = segments[0].prompt_positions.shape[:-1]
        cache = DecodeCache(recorder, counts, self._settings.max_completion_length)
        self._decoder.decode(logits, positions, axes, cache, draws, trail.after_step)

    def _decode_plain(self, request: Request, draws: Draws, trail: ExpertTrail) -> None:
        no_tails = torch.empty(request.count, 0, dtype=torch.long)
        inputs = self._policy.plain_inputs(request.prompt, no_tails, self._policy.features.get)
        self._decoder.generate(inputs, draws, lambda: trail.after_prefill([len(request.prompt)]), trail.after_step)
