"""Keys and values for decoding: one copy of each prompt's, and each live sequence's own."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_grpo.models.packing import PackedRow

_GROWTH = 64  # tokens of room added at a time, at the least


class PromptRecorder:
    """The attention plan of a prefill: it attends as the row does, and keeps each prompt's keys and values."""

    def __init__(self) -> None:
        self.row: PackedRow
        self.by_layer: dict[int, tuple[list[Tensor], list[Tensor]]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        starts = [end + 1 for end in self.row.prompt_ends[:-1]]
        for kept, tensor in zip(self.by_layer.setdefault(layer, ([], [])), (key, value), strict=True):
            kept.extend(tensor[0].transpose(0, 1).tensor_split(starts))
        return self.row.attend(layer, query, key, value, scale)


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
        self._device, self._kv_heads = some_keys[0].device, some_keys[0].shape[1]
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
                kept.new_zeros(len(self.sequences), self._kv_heads, 0, kept.shape[-1])
                for kept in self._prompt[layer]
            ]
        self._max_length, self._length, self._capacity = max_length, 0, 0
        self._gaps: Tensor | None = None  # each row's unused places at the start
        self._seat_rows()

    def advance(self) -> None:
        """Call before each forward pass."""
        self._reserve(1, _GROWTH)
        self._place = torch.tensor([self._length], device=self._device)
        self._length += 1
        self._look_at(self._length)

    def has_room(self, steps: int) -> bool:
        return self._length + steps <= self._capacity

    def hold_still(self, steps: int, growth: int) -> None:
        """Fixes every shape and address until the next `keep`, for at least these steps.

        Before each of their passes call `advance_on_device`, and after them `count`.
        """
        self._reserve(steps, growth)
        self._place = torch.tensor([self._length - 1], device=self._device)
        self._look_at(self._capacity)
        self._own_mask[:, :, self._length :] = -torch.inf

    def advance_on_device(self) -> None:
        self._own_mask.index_fill_(2, self._place.add_(1), 0)

    def count(self, steps: int) -> None:
        self._length += steps

    def keep(self, alive: Sequence[bool]) -> list[int]:
        """Drop finished rows, and return the former row of each that stays. The last rows fill the gaps."""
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
        self._seat_rows()
        return order

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # A small step's cost is its number of calls, hence three dimensions throughout: [rows * kv heads, ...].
        rows, heads, _, width = query.shape
        scale = width**-0.5 if scale is None else scale
        span, (keys, values) = self._own_mask.shape[2], self._own[layer]
        own_keys = keys.index_copy_(2, self._place, key.float()).flatten(0, 1).narrow(1, 0, span)
        own_values = values.index_copy_(2, self._place, value).flatten(0, 1).narrow(1, 0, span)
        prompt_keys, prompt_values = (tensor.flatten(0, 1) for tensor in self._prompt[layer])
        query = query.float().reshape(rows * self._kv_heads, -1, width)
        prompt_scores = torch.baddbmm(self._prompt_mask, self._by_prompt(query), prompt_keys.mT, alpha=scale)
        own_scores = torch.baddbmm(self._own_mask, query, own_keys.mT, alpha=scale)
        weights = torch.cat([self._by_row(prompt_scores), own_scores], dim=-1).softmax(-1).to(value.dtype)
        prompt_weights, own_weights = weights.split_with_sizes([prompt_keys.shape[1], span], dim=-1)
        attended = self._by_row(torch.bmm(self._by_prompt(prompt_weights), prompt_values))
        return attended.baddbmm_(own_weights, own_values).view(rows, 1, heads, -1)

    def _reserve(self, steps: int, growth: int) -> None:
        if not self.has_room(steps):
            added = min(max(growth, steps, self._capacity), self._max_length - self._capacity)
            for pair in self._own.values():
                pair[:] = [torch.nn.functional.pad(tensor, (0, 0, 0, added)) for tensor in pair]
            self._capacity += added

    def _look_at(self, span: int) -> None:
        self._own_mask = torch.zeros(1, 1, span, device=self._device)
        if self._gaps is not None:
            gaps = self._gaps.repeat_interleave(self._kv_heads)[:, None, None]
            self._own_mask = self._own_mask.masked_fill(torch.arange(span, device=self._device) < gaps, -torch.inf)

    def _by_prompt(self, tensor: Tensor) -> Tensor:
        """[rows * kv heads, n, x] to [prompts * kv heads, seats * n, x], so that a prompt's keys are read once."""
        _, count, width = tensor.shape
        return tensor.index_select(0, self._in_seat).view(-1, self._seats * count, width)

    def _by_row(self, tensor: Tensor) -> Tensor:
        _, count, width = tensor.shape
        return tensor.view(-1, count // self._seats, width).index_select(0, self._seat_of)

    def _seat_rows(self) -> None:
        members: dict[int, list[int]] = {prompt: [] for prompt in self._prompts}
        for row, sequence in enumerate(self.sequences):
            members[self._owner[sequence]].append(row)
        self._seats, kv_heads = max(map(len, members.values()), default=0), self._kv_heads
        # An empty seat computes row 0 again, and nobody reads the result.
        in_seat, seat_of = [0] * (len(members) * kv_heads * self._seats), [0] * (len(self.sequences) * kv_heads)
        for block, (rows, head) in enumerate(itertools.product(members.values(), range(kv_heads))):
            for seat, row in enumerate(rows, start=block * self._seats):
                in_seat[seat], seat_of[row * kv_heads + head] = row * kv_heads + head, seat
        self._in_seat = torch.tensor(in_seat, dtype=torch.long, device=self._device)
        self._seat_of = torch.tensor(seat_of, dtype=torch.long, device=self._device)
        self._prompt_mask = self._padding.repeat_interleave(kv_heads, dim=0)[:, None]

    def _drop_finished_prompts(self) -> None:
        live = {self._owner[sequence] for sequence in self.sequences}
        places = [place for place, prompt in enumerate(self._prompts) if prompt in live]
        if len(places) < len(self._prompts):
            self._prompts = [self._prompts[place] for place in places]
            self._padding = self._padding[places]
            for pair in self._prompt.values():
                pair[:] = [tensor[places] for tensor in pair]
