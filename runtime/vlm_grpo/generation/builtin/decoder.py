"""The forward passes of sampling: our own loop for shared prompts, and transformers' generate otherwise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from vlm_grpo.core.findings import Finding
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.generation.builtin.decode_cache import DecodeCache, PromptRecorder
from vlm_grpo.generation.builtin.graph_runner import GraphRunner
from vlm_grpo.generation.builtin.multi_step import DecodeBatch
from vlm_grpo.generation.builtin.routed_experts import ExpertRecorder
from vlm_grpo.generation.builtin.sampling_state import SamplingState
from vlm_grpo.models.attention import AttentionPlan
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.packing import PackedRow, Segment
from vlm_grpo.models.policy import Policy

PREFILL_TOKENS = 4096  # short prompts are prefilled together, up to this many tokens


@dataclass(frozen=True)
class Decoder:
    policy: Policy
    stop: StopRequest
    max_new_tokens: int
    report: Callable[[Finding], None]
    graph_runner: GraphRunner

    def prefill(
        self,
        prompts: Sequence[Prompt],
        segments: Sequence[Segment],
        recorder: PromptRecorder,
        expert_recorder: ExpertRecorder,
    ) -> Tensor:
        """Run each prompt once, and return the head's input at its last token."""
        last_states = []
        for span in spans([len(prompt) for prompt in prompts], PREFILL_TOKENS):
            recorder.row = self.policy.pack(segments[span])
            last_states.append(self.read(recorder.row, prompts[span], recorder))
            expert_recorder.after_prefill([len(prompt) for prompt in prompts[span]])
        return torch.cat(last_states)

    def read(self, row: PackedRow, pieces: Sequence[Prompt], plan: AttentionPlan) -> Tensor:
        """The head's input at the end of each of the row's segments."""
        self.policy.features.prefetch([media for piece in pieces for media in piece.media], self.stop.check)
        self.stop.check()
        return self.policy.run_packed(row, pieces, self.policy.features.get, plan)[row.prompt_ends]

    def new_batch(self, axes: Sequence[int], cache: DecodeCache, state: SamplingState) -> DecodeBatch:
        """A batch with no rows yet. `axes` is the shape of a token's position."""
        policy = self.policy

        def forward(tokens: Tensor, positions: Tensor) -> Tensor:
            step = {"input_ids": tokens[:, None], "position_ids": positions[:, None].expand(*axes, -1, -1)}
            return policy.head(policy.runner.head_inputs(1, **step, attention_plan=cache)[:, 0])

        empty = torch.empty(0, dtype=torch.long, device=policy.device)
        return DecodeBatch(forward, cache, state, self.graph_runner, empty, empty)

    def decode(
        self,
        batch: DecodeBatch,
        after_step: Callable[[Sequence[int]], None],
        can_refill: Callable[[list[int]], bool] = lambda _: False,
    ) -> None:
        """Decodes until all rows have ended, or until `can_refill` is true of the live sequences.

        `after_step` gets the batch's sequences each time that the host has read their tokens.
        """

        def after_read(live: list[int]) -> bool:
            after_step(batch.cache.sequences)
            self.stop.check()
            return can_refill(live)

        self.stop.check()
        batch.drop_finished()
        while batch.cache.sequences and not can_refill(batch.cache.sequences):
            batch.decode(after_read)
            batch.drop_finished()

    def generate(
        self,
        inputs: dict[str, Any],
        state: SamplingState,
        after_prefill: Callable[[], None],
        after_step: Callable[[Sequence[int]], None],
    ) -> int:
        """transformers' generate runs the model. We sample each token, and force it by masking the others.

        Returns the number of decoding passes.
        """
        model, end_ids = self.policy.model, self.policy.distribution.end_ids
        count, length = inputs["input_ids"].shape

        def force_sampled_token(input_ids: Tensor, logits: Tensor) -> Tensor:
            self.stop.check()
            if input_ids.shape[1] == length:
                after_prefill()
            else:
                after_step(range(count))
            live = [sequence for sequence in range(count) if not state.is_done(sequence)]
            tokens = torch.full((count,), end_ids[0], device=logits.device)
            if live:
                tokens[live] = state.draw(logits[live], live)
            return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0.0)

        # generate takes every unset option from the model's generation config, so that config is swapped out.
        original = model.generation_config
        model.generation_config = GenerationConfig(
            do_sample=False,
            use_cache=True,
            max_new_tokens=self.max_new_tokens,
            eos_token_id=list(end_ids),
            pad_token_id=end_ids[0],
        )
        try:
            model.generate(**inputs, logits_processor=LogitsProcessorList([force_sampled_token]))
        finally:
            model.generation_config = original
        return max(len(completion.token_ids) for completion in state.completions) - 1


def spans(sizes: Sequence[int], budget: int) -> Iterator[slice]:
    """Slices of consecutive items that fit the budget. An item that is too large gets its own slice."""
    start, total = 0, 0
    for index, size in enumerate(sizes):
        if index > start and total + size > budget:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))
