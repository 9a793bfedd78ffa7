"""Packs several prompts and their completions into one row, with each prompt only once.

The row is [prompt A, A's completions, prompt B, B's completions, ...]. Each completion's positions start at the
end of its prompt. A completion attends to its prompt and to itself. The last token of a completion predicts
nothing, so that token is left out.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vlm_grpo.models.masks import CAUSAL, AttentionPattern, attend_causally, attend_masked, is_among
from vlm_grpo.models.recurrent import DeltaRule, RecurrentState
from vlm_grpo.models.varlen import Kernel, Spans, attend_shared_prompts, shared_prompt_spans, suits_width


@dataclass(frozen=True)
class Segment:
    prompt_ids: Tensor
    prompt_positions: Tensor
    completions: Sequence[Sequence[int]] = ()
    # If the completions contain images: the positions of each completion, counted from the end of the prompt.
    completion_positions: Sequence[Tensor] = ()

    @property
    def tail_lengths(self) -> list[int]:
        """The number of tokens that each completion has in the row. Completions with none are omitted."""
        return [len(tokens) - 1 for tokens in self.completions if len(tokens) > 1]


@dataclass(frozen=True)
class _Layout:
    prompt_length: int
    tail_length: int  # the total number of the completions' tokens in the row
    # [completions, longest]: each completion's indices in the tail, right-padded with its last index.
    padded: Tensor
    # [tail_length]: the indices of the real tokens in the flattened padded form.
    unpadded: Tensor


# The masks of one segment's prompt and of its padded completions.
_Masks = tuple[Tensor | None, Tensor | None]


class PackedRow:
    def __init__(
        self,
        segments: Sequence[Segment],
        device: torch.device,
        kernel: Kernel | None = None,
        placeholder_ids: Collection[int] = (),
    ) -> None:
        ids, positions, predictors, prompt_ends = [], [], [], []
        start = 0
        for segment in segments:
            ids.append(segment.prompt_ids)
            positions.append(segment.prompt_positions)
            start += len(segment.prompt_ids)
            prompt_ends.append(start - 1)
            first_position = int(segment.prompt_positions.max()) + 1
            for index, completion in enumerate(segment.completions):
                steps = torch.arange(len(completion) - 1)
                ids.append(torch.tensor(completion[:-1], dtype=torch.long))
                own = segment.completion_positions[index][..., :-1] if segment.completion_positions else steps
                positions.append((first_position + own).expand(*segment.prompt_positions.shape[:-1], -1))
                predictors += [prompt_ends[-1], *range(start, start + len(steps))]
                start += len(steps)
        self.is_image = is_among(torch.cat(ids), placeholder_ids)  # on the host
        self.input_ids = torch.cat(ids)[None].to(device)
        self.position_ids = torch.cat(positions, dim=-1).unsqueeze(-2).to(device)
        # For every completion token, in order, the index in the row whose logits predict it.
        self.predictors = torch.tensor(predictors, dtype=torch.long, device=device)
        self.prompt_ends = prompt_ends
        self._segments, self._device, self._kernel = segments, device, kernel
        self._longest = max(len(one.prompt_ids) + max(one.tail_lengths, default=0) for one in segments)
        self._has_images = bool(self.is_image.any())
        self._masks: dict[AttentionPattern, list[_Masks]] = {}

    @cached_property
    def _layouts(self) -> list[_Layout]:
        return [_layout(segment, self._device) for segment in self._segments]

    @cached_property
    def _sequences(self) -> tuple[Spans, Tensor]:
        return shared_prompt_spans([(len(s.prompt_ids), s.tail_lengths) for s in self._segments], self._device)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        pattern: AttentionPattern = CAUSAL,
    ) -> Tensor:
        is_causal = pattern.is_causal_for(self._longest, self._has_images)
        if is_causal and self._kernel and suits_width(query.shape[-1]) and value.shape[-1] == query.shape[-1]:
            return attend_shared_prompts(self._kernel, *self._sequences, query, key, value, scale)
        masks = [(None, None)] * len(self._layouts) if is_causal else self._masks_of(pattern)
        # A split has a single backward node. With one slice per segment, the backward pass of each slice would
        # allocate a tensor as large as the row.
        pieces = list(zip(*(tensor.split(self._sizes, dim=2) for tensor in (query, key, value)), strict=True))
        outputs = []
        for layout, (prompt_mask, tail_mask), prompt, tail in zip(
            self._layouts, masks, pieces[::2], pieces[1::2], strict=True
        ):
            q, k, v = prompt
            outputs.append(_attend(q, k, v, prompt_mask, scale)[0].transpose(0, 1))
            if layout.tail_length:
                outputs.append(_attend_completions(layout, prompt, tail, tail_mask, scale))
        return torch.cat(outputs)[None]

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        return self.recur_with_states(rule, inputs)[0]

    def recur_with_states(self, rule: DeltaRule, inputs: Tensor) -> tuple[Tensor, list[RecurrentState]]:
        """Runs each prompt once, and starts its completions from its final state. Also returns those states."""
        pieces, outputs, states = inputs[0].split(self._sizes), [], []
        for layout, prompt, tail in zip(self._layouts, pieces[::2], pieces[1::2], strict=True):
            of_prompt, state = rule.run(prompt[None], None, keeps_state=True)
            outputs.append(of_prompt[0])
            states.append(state)
            if layout.tail_length:
                # Padding is on the right, so it does not affect any real token.
                padded = tail.index_select(0, layout.padded.flatten()).unflatten(0, layout.padded.shape)
                of_tails, _ = rule.run(padded, state.repeated(len(padded)), keeps_state=False)
                outputs.append(of_tails.flatten(0, 1).index_select(0, layout.unpadded))
        return torch.cat(outputs)[None], states

    @property
    def _sizes(self) -> list[int]:
        return [size for layout in self._layouts for size in (layout.prompt_length, layout.tail_length)]

    def _masks_of(self, pattern: AttentionPattern) -> list[_Masks]:
        if pattern not in self._masks:
            parts = self.is_image.to(self._device).split(self._sizes)
            self._masks[pattern] = [
                (pattern.mask(prompt[None]), pattern.mask(tail[layout.padded], layout.prompt_length))
                for layout, prompt, tail in zip(self._layouts, parts[::2], parts[1::2], strict=True)
            ]
        return self._masks[pattern]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    if mask is None:
        return attend_causally(query, key, value, scale)
    return attend_masked(query, key, value, mask, scale)


def _layout(segment: Segment, device: torch.device) -> _Layout:
    lengths = torch.tensor(segment.tail_lengths, dtype=torch.long)
    steps = torch.arange(int(lengths.max()) if len(lengths) else 0)
    padded = (lengths.cumsum(0) - lengths)[:, None] + torch.minimum(steps, lengths[:, None] - 1)
    unpadded = (steps < lengths[:, None]).flatten().nonzero()[:, 0]
    return _Layout(len(segment.prompt_ids), int(lengths.sum()), padded.to(device), unpadded.to(device))


def _attend_completions(
    layout: _Layout, prompt: Sequence[Tensor], tail: Sequence[Tensor], mask: Tensor | None, scale: float | None
) -> Tensor:
    count, longest = layout.padded.shape
    query, own_key, own_value = (
        tensor[0].index_select(1, layout.padded.flatten()).unflatten(1, (count, longest)).transpose(0, 1)
        for tensor in tail
    )
    key = torch.cat([prompt[1].expand(count, -1, -1, -1), own_key], dim=2)
    value = torch.cat([prompt[2].expand(count, -1, -1, -1), own_value], dim=2)
    # Padding is on the right, so causality alone hides it from every real token.
    return _attend(query, key, value, mask, scale).transpose(1, 2).flatten(0, 1).index_select(0, layout.unpadded)
