"""The model's passes while it samples: ours on shared prompts, and transformers' own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from vlm_grpo.findings import Finding
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.models.attention import AttentionPlan
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.packing import PackedRow, Segment
from vlm_grpo.models.policy import Policy
from vlm_grpo.rollout.bursts import decode_in_bursts
from vlm_grpo.rollout.decode_cache import DecodeCache, PromptRecorder
from vlm_grpo.rollout.drawing import Draws
from vlm_grpo.rollout.expert_trail import ExpertTrail
from vlm_grpo.rollout.replaying import Replayer
from vlm_grpo.rollout.thin_products import thin_products

PREFILL_TOKENS = 4096  # short prompts are prefilled together, up to this many tokens


@dataclass(frozen=True)
class Decoder:
    policy: Policy
    stop: StopRequest
    max_new_tokens: int
    report: Callable[[Finding], None]
    # With one, tokens are decoded in bursts; without, the host sees each before the next.
    replayer: Replayer | None = None

    def prefill(
        self, prompts: Sequence[Prompt], segments: Sequence[Segment], recorder: PromptRecorder, trail: ExpertTrail
    ) -> Tensor:
        """Run each prompt once, and return the head's input at its last token."""
        last_states = []
        for span in spans([len(prompt) for prompt in prompts], PREFILL_TOKENS):
            recorder.row = self.policy.pack(segments[span])
            last_states.append(self.read(recorder.row, prompts[span], recorder))
            trail.after_prefill([len(prompt) for prompt in prompts[span]])
        return torch.cat(last_states)

    def read(self, row: PackedRow, pieces: Sequence[Prompt], plan: AttentionPlan) -> Tensor:
        """The head's input at the end of each of the row's segments."""
        for media in (media for piece in pieces for media in piece.media):
            self.stop.check()
            self.policy.features.get(media)
        self.stop.check()
        return self.policy.run_packed(row, pieces, self.policy.features.get, plan)[row.prompt_ends]

    def decode(
        self,
        logits: Tensor,
        positions: Tensor,
        axes: Sequence[int],
        cache: DecodeCache,
        draws: Draws,
        after_step: Callable[[Sequence[int]], None],
    ) -> None:
        """From each sequence's first logits and the largest position that it has used."""
        policy = self.policy

        def forward(tokens: Tensor, positions: Tensor) -> Tensor:
            step = {"input_ids": tokens[:, None], "position_ids": positions[:, None].expand(*axes, -1, -1)}
            return policy.head(policy.adapter.head_inputs(policy.model, 1, **step, attention_plan=cache)[:, 0])

        self.stop.check()
        tokens = draws.draw(logits, cache.sequences)
        with thin_products(policy.model, self.report):
            if self.replayer and not self.replayer.obstacle:
                decode_in_bursts(forward, tokens, positions, cache, draws, self.replayer, self.stop)
                return
            while rows := cache.keep([not draws.is_done(sequence) for sequence in cache.sequences]):
                self.stop.check()
                positions = positions[rows] + 1
                cache.advance()
                logits = forward(tokens[rows], positions)
                after_step(cache.sequences)
                tokens = draws.draw(logits, cache.sequences)

    def generate(
        self,
        inputs: dict[str, Any],
        draws: Draws,
        after_prefill: Callable[[], None],
        after_step: Callable[[Sequence[int]], None],
    ) -> None:
        """transformers' generate runs the model, and is handed our own draw as its only choice."""
        model, end_ids = self.policy.model, self.policy.distribution.end_ids
        count, length = inputs["input_ids"].shape

        def force_our_draw(input_ids: Tensor, logits: Tensor) -> Tensor:
            self.stop.check()
            if input_ids.shape[1] == length:
                after_prefill()
            else:
                after_step(range(count))
            live = [sequence for sequence in range(count) if not draws.is_done(sequence)]
            tokens = torch.full((count,), end_ids[0], device=logits.device)
            if live:
                tokens[live] = draws.draw(logits[live], live)
            return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0.0)

        # generate fills whatever it is not told from the model's own config, so that one steps aside.
        original = model.generation_config
        model.generation_config = GenerationConfig(
            do_sample=False,
            use_cache=True,
            max_new_tokens=self.max_new_tokens,
            eos_token_id=list(end_ids),
            pad_token_id=end_ids[0],
        )
        try:
            model.generate(**inputs, logits_processor=LogitsProcessorList([force_our_draw]))
        finally:
            model.generation_config = original


def spans(sizes: Sequence[int], budget: int) -> Iterator[slice]:
    """Consecutive runs that fit the budget; an item that is too large stands alone."""
    start, total = 0, 0
    for index, size in enumerate(sizes):
        if index > start and total + size > budget:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))
