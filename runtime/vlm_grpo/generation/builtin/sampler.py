"""The built-in sampler."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

import torch

from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.core.findings import Finding, warn
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.generation.builtin.batch_size import MAX_EPISODES, BatchSize, batch_size
from vlm_grpo.generation.builtin.decode_cache import DecodeCache, PromptRecorder
from vlm_grpo.generation.builtin.decoder import Decoder, spans
from vlm_grpo.generation.builtin.episodes import CachedTurns, PlainTurns
from vlm_grpo.generation.builtin.graph_runner import graph_runner_for
from vlm_grpo.generation.builtin.multi_step import DecodeBatch
from vlm_grpo.generation.builtin.routed_experts import ExpertRecorder
from vlm_grpo.generation.builtin.sampling_state import SamplingState
from vlm_grpo.generation.sampler import Advance, LiveEpisode, Occupancy, Request, SampledTurn, turn_requests
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.group import Group
from vlm_grpo.models.policy import Policy

# A refill costs a new recording of the step, so it waits until this share of the batch is free.
_REFILL_SHARE = 1 / 8
# A repetition penalty keeps one flag per vocabulary entry for every sequence, including those that still wait.
_ROWS_WITH_A_PENALTY = 1024
# transformers' generate prefills all rows at once, so this limits the prompt tokens of a batch on the plain path.
_PLAIN_PROMPT_TOKENS = 16384
# To size a batch, an episode is taken to have this many turns, with observations as long as its prompt.
_ASSUMED_TURNS = 4
# These have one entry per token, and `Policy.episode_inputs` cannot pad them.
_UNPADDABLE_INPUTS = {"cross_attention_mask", "position_ids", "labels"}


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
        self.occupancy = Occupancy()
        self._distribution = replace(policy.distribution, temperature=config.temperature)
        self._routing = policy.routing if config.routing_replay else None
        # Sharded ranks coordinate each forward pass on the host, and routed experts are also recorded there.
        needs_host = on_shards or self._routing is not None
        graph_runner = graph_runner_for(policy.device, report, config.replay_decoding and not needs_host)
        self._decoder = Decoder(policy, stop or StopRequest(), config.max_completion_length, report, graph_runner)

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], policy_version: int) -> list[Group]:
        if not requests:
            return []
        counts, longest = [request.count for request in requests], max(len(one.prompt) for one in requests)
        size = batch_size(self._policy, self._config, counts, longest, self._config.max_completion_length)
        groups: dict[int, Group] = {}
        for indices in self._batches(requests, size):
            batch = [requests[index] for index in indices]
            state = SamplingState(batch, self._distribution, self._config, policy_version)
            expert_recorder = ExpertRecorder(self._routing)
            with self._recording_experts(), closing(self._decoder.graph_runner):
                if self._policy.shares_prompt:
                    passes = self._decode_shared(batch, size, state, expert_recorder)
                else:
                    passes = self._decode_plain(batch, state, expert_recorder)
            self._count(state, passes, min(max(size.rows, *counts), len(state.completions)))
            for completion in state.completions:
                completion.text = self._encoder.reply_text(completion.token_ids)
            completions = iter(state.completions)
            sampled = [Group(one.prompt, list(itertools.islice(completions, one.count))) for one in batch]
            expert_recorder.attach(sampled)
            groups |= zip(indices, sampled, strict=True)
        return [groups[index] for index in range(len(requests))]

    @torch.no_grad()
    def sample_episodes(self, episode_groups: Sequence[Sequence[LiveEpisode]], advance: Advance) -> None:
        counts, shared = [len(members) for members in episode_groups], self._policy.shares_prompt
        if not counts:
            return
        longest = max(len(members[0].group.prompt) for members in episode_groups)
        assumed = _ASSUMED_TURNS * (longest + self._config.max_completion_length)
        # At the end of a turn, each episode's keys are copied out of the batch, so they are held twice.
        size = batch_size(
            self._policy, self._config, counts, longest, 2 * min(assumed, self._encoder.episode_limit)
        )
        rows = self._config.sampling_batch_size or min(size.rows, MAX_EPISODES)
        for span in spans(counts, rows if shared else 0):
            live = [episode for members in episode_groups[span] for episode in members]
            expert_recorder = ExpertRecorder(self._routing)
            with self._recording_experts(), closing(self._decoder.graph_runner):
                turns = (CachedTurns if shared else PlainTurns)(
                    self._decoder, episode_groups[span], expert_recorder
                )
                while live:
                    requests = [request for _, request in turn_requests(live)]
                    state = SamplingState(
                        requests, self._distribution, self._config, live[0].completion.policy_version
                    )
                    self._count(state, turns.take(live, state), sum(counts[span]))
                    drawn = [
                        SampledTurn(one.token_ids, one.sampler_logprobs, one.finished) for one in state.completions
                    ]
                    live = advance(live, drawn)
            expert_recorder.attach([members[0].group for members in episode_groups[span]])

    def _batches(self, requests: Sequence[Request], size: BatchSize) -> Iterator[Sequence[int]]:
        """The indices of the requests that share one `SamplingState`."""
        indices, counts = range(len(requests)), [request.count for request in requests]
        if self._policy.shares_prompt:
            limit = sum(counts) if self._config.repetition_penalty == 1 else max(size.rows, _ROWS_WITH_A_PENALTY)
            yield from (indices[span] for span in spans(counts, limit))
            return
        by_inputs: dict[frozenset[str], list[int]] = {}
        for index in sorted(indices, key=lambda index: len(requests[index].prompt)):
            by_inputs.setdefault(frozenset(requests[index].prompt.inputs), []).append(index)
        for names, alike in by_inputs.items():
            # --share_prompt false is the baseline of the equality tests, so it keeps to one prompt at a time.
            is_alone = self._routing or names & _UNPADDABLE_INPUTS or not self._config.share_prompt
            limit = 0 if is_alone else min(size.rows, _PLAIN_PROMPT_TOKENS // len(requests[alike[-1]].prompt))
            yield from (alike[span] for span in spans([counts[index] for index in alike], limit))

    def _decode_shared(
        self, requests: Sequence[Request], size: BatchSize, state: SamplingState, expert_recorder: ExpertRecorder
    ) -> int:
        """Continuous batching: when enough replies have ended, waiting groups take their rows."""
        policy, waiting = self._policy, deque(requests)
        axes = policy.segment(requests[0].prompt).prompt_positions.shape[:-1]
        cache = DecodeCache(policy.device)
        batch = self._decoder.new_batch(axes, cache, state)

        def fits(rows: int, prompts: int) -> bool:
            return bool(waiting) and (
                not rows or (rows + waiting[0].count <= size.rows and prompts < size.prompts)
            )

        def can_refill(live: list[int]) -> bool:
            return len(live) <= (1 - _REFILL_SHARE) * size.rows and fits(len(live), cache.count_prompts(live))

        with policy.decoding(self._decoder.report):
            while waiting or cache.sequences:
                rows, prompts = len(cache.sequences), cache.count_prompts(cache.sequences)
                admitted: list[Request] = []
                while fits(rows, prompts + len(admitted)):
                    admitted.append(waiting.popleft())
                    rows += admitted[-1].count
                self._admit(admitted, batch, expert_recorder)
                self._decoder.decode(batch, expert_recorder.after_step, can_refill)
        return batch.passes

    def _admit(self, requests: Sequence[Request], batch: DecodeBatch, expert_recorder: ExpertRecorder) -> None:
        policy, prompts = self._policy, [request.prompt for request in requests]
        segments, recorder = [policy.segment(prompt) for prompt in prompts], PromptRecorder()
        logits = policy.head(self._decoder.prefill(prompts, segments, recorder, expert_recorder))
        prompt_of_row = [index for index, request in enumerate(requests) for _ in range(request.count)]
        last_positions = torch.tensor([int(one.prompt_positions.max()) for one in segments])
        sequences = batch.cache.add(recorder, [request.count for request in requests])
        batch.start(sequences, logits[prompt_of_row], last_positions[prompt_of_row].to(policy.device))

    def _decode_plain(
        self, requests: Sequence[Request], state: SamplingState, expert_recorder: ExpertRecorder
    ) -> int:
        policy, first = self._policy, requests[0]
        self._decoder.encode_media([request.prompt for request in requests])
        if len(requests) == 1:
            no_tails = torch.empty(first.count, 0, dtype=torch.long)
            inputs = policy.plain_inputs(first.prompt, no_tails, policy.features.get)
        else:
            rows = [[request.prompt] for request in requests for _ in range(request.count)]
            inputs = policy.episode_inputs(rows, policy.features.get, pad_left=True)
        return self._decoder.generate(
            inputs, state, lambda: expert_recorder.after_prefill([len(first.prompt)]), expert_recorder.after_step
        )

    def _recording_experts(self) -> AbstractContextManager[None]:
        return self._routing.recording() if self._routing else nullcontext()

    def _count(self, state: SamplingState, passes: int, full_batch: int) -> None:
        self.occupancy.tokens += sum(len(completion.token_ids) - 1 for completion in state.completions)
        self.occupancy.capacity += passes * full_batch
