"""The built-in sampler."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.core.findings import Finding, warn
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.generation.builtin.decode_cache import DecodeCache, PromptRecorder
from vlm_grpo.generation.builtin.decoder import Decoder, spans
from vlm_grpo.generation.builtin.episodes import CachedTurns, PlainTurns
from vlm_grpo.generation.builtin.graph_runner import graph_runner_for
from vlm_grpo.generation.builtin.routed_experts import ExpertRecorder
from vlm_grpo.generation.builtin.sampling_state import SamplingState
from vlm_grpo.generation.sampler import Advance, LiveEpisode, Request, SampledTurn, turn_requests
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.group import Group
from vlm_grpo.models.policy import Policy


class BuiltinSampler:
    def __init__(
        self,
        policy: Policy,
        encoder: Encoder,
        config: SamplingConfig,
        stop: StopRequest | None = None,
        report: Callable[[Finding], None] = warn,
        on_shards: bool = False,
    ) -> None:
        self._policy = policy
        self._encoder = encoder
        self._config = config
        self._distribution = replace(policy.distribution, temperature=config.temperature)
        self._routing = policy.routing if config.routing_replay else None
        # Sharded ranks coordinate each forward pass on the host, and routed experts are also recorded there.
        needs_host = on_shards or self._routing is not None
        graph_runner = (
            graph_runner_for(policy.device, report) if config.replay_decoding and not needs_host else None
        )
        self._decoder = Decoder(policy, stop or StopRequest(), config.max_completion_length, report, graph_runner)

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]:
        budget = (self._config.sampling_batch_size or 128) if self._policy.shares_prompt else 0
        groups = []
        for span in spans([request.count for request in requests], budget):
            batch = requests[span]
            state = SamplingState(batch, self._distribution, self._config, policy_version)
            expert_recorder = ExpertRecorder(self._routing)
            with self._routing.recording() if self._routing else nullcontext():
                if self._policy.shares_prompt:
                    self._decode_shared(batch, state, expert_recorder)
                else:
                    self._decode_plain(batch[0], state, expert_recorder)
            for completion in state.completions:
                completion.text = self._encoder.reply_text(completion.token_ids)
            completions = iter(state.completions)
            groups += [
                Group(request.prompt, list(itertools.islice(completions, request.count))) for request in batch
            ]
            expert_recorder.attach(groups[-len(batch) :])
        return groups

    @torch.no_grad()
    def sample_episodes(self, episode_groups: Sequence[Sequence[LiveEpisode]], advance: Advance) -> None:
        shared = self._policy.shares_prompt
        for span in spans(
            [len(members) for members in episode_groups],
            (self._config.sampling_batch_size or 128) if shared else 0,
        ):
            live = [episode for members in episode_groups[span] for episode in members]
            expert_recorder = ExpertRecorder(self._routing)
            with self._routing.recording() if self._routing else nullcontext():
                turns = (CachedTurns if shared else PlainTurns)(
                    self._decoder, episode_groups[span], expert_recorder
                )
                while live:
                    requests = [request for _, request in turn_requests(live)]
                    state = SamplingState(
                        requests, self._distribution, self._config, live[0].completion.policy_version
                    )
                    turns.take(live, state)
                    drawn = [
                        SampledTurn(one.token_ids, one.sampler_logprobs, one.finished) for one in state.completions
                    ]
                    live = advance(live, drawn)
            expert_recorder.attach([members[0].group for members in episode_groups[span]])

    def _decode_shared(
        self, requests: Sequence[Request], state: SamplingState, expert_recorder: ExpertRecorder
    ) -> None:
        policy, prompts = self._policy, [request.prompt for request in requests]
        segments = [policy.segment(prompt) for prompt in prompts]
        counts = [request.count for request in requests]
        recorder = PromptRecorder()
        repeats = torch.tensor(counts, device=policy.device)
        states = self._decoder.prefill(prompts, segments, recorder, expert_recorder)
        logits = policy.head(states).repeat_interleave(repeats, dim=0)
        positions = repeats.new_tensor([int(s.prompt_positions.max()) for s in segments]).repeat_interleave(
            repeats
        )
        axes = segments[0].prompt_positions.shape[:-1]
        cache = DecodeCache(recorder, counts, self._config.max_completion_length)
        self._decoder.decode(logits, positions, axes, cache, state, expert_recorder.after_step)

    def _decode_plain(self, request: Request, state: SamplingState, expert_recorder: ExpertRecorder) -> None:
        no_tails = torch.empty(request.count, 0, dtype=torch.long)
        inputs = self._policy.plain_inputs(request.prompt, no_tails, self._policy.features.get)
        self._decoder.generate(
            inputs, state, lambda: expert_recorder.after_prefill([len(request.prompt)]), expert_recorder.after_step
        )
