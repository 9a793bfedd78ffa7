"""The KV cache for decoding. It stores each prompt once, and each live sequence's new tokens separately."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_grpo.models.masks import CAUSAL, AttentionPattern
from vlm_grpo.models.packing import PackedRow

_GROWTH = 64  # the cache grows by at least this many tokens at a time


class PromptRecorder:
    """The attention plan of a prefill: it attends as the row does, and keeps each prompt's keys and values."""

    def __init__(self) -> None:
        self.row: PackedRow
        self.by_layer: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
        self.has_windows = False  # whether any layer has a sliding window

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, pattern: AttentionPattern
    ) -> Tensor:
        self.has_windows |= pattern.window is not None
        starts = [end + 1 for end in self.row.prompt_ends[:-1]]
        for kept, tensor in zip(self.by_layer.setdefault(layer, ([], [])), (key, value), strict=True):
            kept.extend(tensor[0].transpose(0, 1).tensor_split(starts))
        return self.row.attend(layer, query, key, value, scale, pattern)


@dataclass(frozen=True)
class _Slots:
    """Regroups queries by prompt, so that a prompt's keys are read once. A prompt has `count` slots."""

    count: int
    row_in_slot: Tensor
    slot_of_row: Tensor
    prompt_mask: Tensor  # hides the padding of the shorter prompts

    def by_prompt(self, tensor: Tensor) -> Tensor:
        """[rows * kv heads, n, x] to [prompts * kv heads, slots * n, x]."""
        _, size, width = tensor.shape
        return tensor.index_select(0, self.row_in_slot).view(-1, self.count * size, width)

    def by_row(self, tensor: Tensor) -> Tensor:
        _, size, width = tensor.shape
        return tensor.view(-1, size // self.count, width).index_select(0, self.slot_of_row)


class DecodeCache:
    """The attention plan of a decoding step. Row r of the batch is sequence `sequences[r]`.

    Keys are held in fp32: Qwen's attention scores reach the hundreds, where bfloat16 has steps of 1 or more.
    """

    def __init__(self, recorder: PromptRecorder, counts: Sequence[int], max_length: int) -> None:
        self._owner = [prompt for prompt, count in enumerate(counts) for _ in range(count)]
        self._prompts = list(range(len(counts)))
        self.sequences = list(range(len(self._owner)))
        self._prompt: dict[int, list[Tensor]] = {}  # keys and values, [prompts, kv heads, longest, width]
        self._own: dict[int, list[Tensor]] = {}  # keys and values, [rows, kv heads, capacity, width]
        some_keys = next(iter(recorder.by_layer.values()))[0]
        self._device, self._prompt_lengths = some_keys[0].device, [len(keys) for keys in some_keys]
        # Gemma 4's layers differ in their number of kv heads.
        self._head_counts = {keys[0].shape[1] for keys, _ in recorder.by_layer.values()}
        self._has_windows = recorder.has_windows
        self._padding = pad_sequence(
            [torch.zeros(len(keys), device=self._device) for keys in some_keys], True, padding_value=-torch.inf
        )
        while recorder.by_layer:
            layer, recorded = recorder.by_layer.popitem()
            keys, values = (
                pad_sequence(parts, batch_first=True).transpose(1, 2).contiguous() for parts in recorded
            )
            self._prompt[layer] = [keys.float(), values]
            self._own[layer] = [
                kept.new_zeros(len(self.sequences), kept.shape[1], 0, kept.shape[-1])
                for kept in self._prompt[layer]
            ]
        self._max_length, self._length, self._capacity = max_length, 0, 0
        self._gaps: Tensor | None = None  # the length of each row's left padding
        self._assign_slots()

    def advance(self) -> None:
        """Call before each forward pass."""
        self._reserve(1, _GROWTH)
        self._place = torch.tensor([self._length], device=self._device)
        self._length += 1
        self._build_masks(self._length)

    def has_room(self, steps: int) -> bool:
        return self._length + steps <= self._capacity

    def freeze_shapes(self, steps: int, growth: int) -> None:
        """Keep every shape and memory address constant until the next `keep`, with room for at least `steps`.

        Call `advance_on_device` before each of those forward passes, and `count` after the last one.
        """
        self._reserve(steps, growth)
        self._place = torch.tensor([self._length - 1], device=self._device)
        self._build_masks(self._capacity)
        for mask in self._own_masks.values():
            mask[:, :, self._length :] = -torch.inf

    def advance_on_device(self) -> None:
        self._place.add_(1)
        for mask in self._own_masks.values():
            mask.index_fill_(2, self._place, 0)

    def count(self, steps: int) -> None:
        self._length += steps

    def keep(self, alive: Sequence[bool]) -> list[int]:
        """Drop finished rows, and return the old index of each remaining row. The last rows fill the gaps."""
        count = sum(alive)
        order = list(range(count))
        if count == len(alive):
            return order
        gaps = [row for row in order if not alive[row]]
        movers = [row for row in range(count, len(alive)) if alive[row]]
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        targets, sources = (torch.tensor(rows, dtype=torch.long, device=self._device) for rows in (gaps, movers))
        for pair in self._own.values():
            for index, tensor in enumerate(pair):
                tensor[targets, :, : self._length] = tensor[sources, :, : self._length]
                pair[index] = tensor[:count]
        self.sequences = [self.sequences[row] for row in order]
        self._gaps = None if self._gaps is None else self._gaps[order]
        self._drop_finished_prompts()
        self._assign_slots()
        return order

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        pattern: AttentionPattern = CAUSAL,
    ) -> Tensor:
        # The number of torch calls dominates a small step, so all tensors stay 3-D: [rows * kv heads, ...].
        (rows, heads, _, width), kv_heads = query.shape, key.shape[1]
        scale = width**-0.5 if scale is None else scale
        slots, own_mask = self._slots[kv_heads], self._own_masks[kv_heads]
        span, (keys, values) = own_mask.shape[2], self._own[layer]
        own_keys = keys.index_copy_(2, self._place, key.float()).flatten(0, 1).narrow(1, 0, span)
        own_values = values.index_copy_(2, self._place, value).flatten(0, 1).narrow(1, 0, span)
        prompt_keys, prompt_values = (tensor.flatten(0, 1) for tensor in self._prompt[layer])
        query = query.float().reshape(rows * kv_heads, -1, width)
        prompt_scores = torch.baddbmm(slots.prompt_mask, slots.by_prompt(query), prompt_keys.mT, alpha=scale)
        own_scores = torch.baddbmm(own_mask, query, own_keys.mT, alpha=scale)
        scores = torch.cat([slots.by_row(prompt_scores), own_scores], dim=-1)
        if pattern.window:
            has_left_window = self._key_places <= self._place - pattern.window
            scores.view(rows, heads, -1).masked_fill_(has_left_window, -torch.inf)
        weights = scores.softmax(-1).to(value.dtype)
        prompt_weights, own_weights = weights.split_with_sizes([prompt_keys.shape[1], span], dim=-1)
        attended = slots.by_row(torch.bmm(slots.by_prompt(prompt_weights), prompt_values))
        return attended.baddbmm_(own_weights, own_values).view(rows, 1, heads, -1)

    def _reserve(self, steps: int, growth: int) -> None:
        if not self.has_room(steps):
            added = min(max(growth, steps, self._capacity), self._max_length - self._capacity)
            for pair in self._own.values():
                pair[:] = [torch.nn.functional.pad(tensor, (0, 0, 0, added)) for tensor in pair]
            self._capacity += added

    def _build_masks(self, span: int) -> None:
        self._own_masks = {count: torch.zeros(1, 1, span, device=self._device) for count in self._head_counts}
        if self._gaps is not None:
            is_gap = torch.arange(span, device=self._device) < self._gaps[:, None, None]
            for count, mask in self._own_masks.items():
                self._own_masks[count] = mask.masked_fill(is_gap.repeat_interleave(count, dim=0), -torch.inf)
        if self._has_windows:
            self._key_places = self._places_of_keys(span)

    def _places_of_keys(self, span: int) -> Tensor:
        """[rows, 1, prompt keys + own keys], on the same scale as `_place`. Own keys follow the prompt."""
        lengths = [self._prompt_lengths[self._owner[sequence]] for sequence in self.sequences]
        starts = (0 if self._gaps is None else self._gaps) - torch.tensor(lengths, device=self._device)
        of_prompt = starts[:, None] + torch.arange(self._padding.shape[1], device=self._device)
        own = torch.arange(span, device=self._device).expand(len(lengths), -1)
        return torch.cat([of_prompt, own], dim=1)[:, None]

    def _assign_slots(self) -> None:
        members: dict[int, list[int]] = {prompt: [] for prompt in self._prompts}
        for row, sequence in enumerate(self.sequences):
            members[self._owner[sequence]].append(row)
        self._slots = {count: self._slots_for(list(members.values()), count) for count in self._head_counts}

    def _slots_for(self, rows_by_prompt: list[list[int]], kv_heads: int) -> _Slots:
        count = max(map(len, rows_by_prompt), default=0)
        # An empty slot computes row 0 again, and the result is ignored.
        row_in_slot = [0] * (len(rows_by_prompt) * kv_heads * count)
        slot_of_row = [0] * (len(self.sequences) * kv_heads)
        for block, (rows, head) in enumerate(itertools.product(rows_by_prompt, range(kv_heads))):
            for slot, row in enumerate(rows, start=block * count):
                row_in_slot[slot], slot_of_row[row * kv_heads + head] = row * kv_heads + head, slot
        return _Slots(
            count,
            torch.tensor(row_in_slot, dtype=torch.long, device=self._device),
            torch.tensor(slot_of_row, dtype=torch.long, device=self._device),
            self._padding.repeat_interleave(kv_heads, dim=0)[:, None],
        )

    def _drop_finished_prompts(self) -> None:
        live = {self._owner[sequence] for sequence in self.sequences}
        places = [place for place, prompt in enumerate(self._prompts) if prompt in live]
        if len(places) < len(self._prompts):
            self._prompts = [self._prompts[place] for place in places]
            self._padding = self._padding[places]
            for pair in self._prompt.values():
                pair[:] = [tensor[places] for tensor in pair]
