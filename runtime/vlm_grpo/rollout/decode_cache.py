"""Keys and values for decoding: one copy of each prompt's, and each live sequence's own."""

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
        self._prompt: dict[int, list[Tensor]] = {}  # keys and values, [prompts, kv heads, longest, width]
        self._own: dict[int, list[Tensor]] = {}  # keys and values, [rows, kv heads, capacity, width]
        some_keys = next(iter(recorder.by_layer.values()))[0]
        self._device = some_keys[0].device
        self._padding = pad_sequence(
            [torch.zeros(len(keys), device=self._device) for keys in some_keys], True, padding_value=-torch.inf
        )[:, None, None, None, :]
        while recorder.by_layer:
            layer, recorded = recorder.by_layer.popitem()
            keys, values = (
                pad_sequence(parts, batch_first=True).transpose(1, 2).contiguous() for parts in recorded
            )
            self._prompt[layer] = [keys.float(), values]
        self._max_length = max_length
        self._length = 0
        self._owner = [prompt for prompt, count in enumerate(counts) for _ in range(count)]
        self._prompts = list(range(len(counts)))
        self.sequences = list(range(len(self._owner)))
        self._seat_rows()

    def advance(self) -> None:
        """Call before each forward pass."""
        self._length += 1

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
        self._drop_finished_prompts()
        self._seat_rows()
        return order

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        rows, heads, _, width = query.shape
        own_keys, own_values = self._append(layer, key.float(), value)
        prompt_keys, prompt_values = self._prompt[layer]
        query = query.float().reshape(rows, key.shape[1], -1, width) * (width**-0.5 if scale is None else scale)
        prompt_scores = self._by_prompt(query) @ prompt_keys.mT
        prompt_scores = (prompt_scores.unflatten(2, (self._seats, -1)) + self._padding).flatten(2, 3)
        own_scores = self._own_scores(query, own_keys)
        weights = torch.cat([self._by_row(prompt_scores), own_scores], dim=-1).softmax(-1).to(value.dtype)
        prompt_weights, own_weights = weights.split([prompt_keys.shape[2], self._length], dim=-1)
        attended = self._by_row(self._by_prompt(prompt_weights) @ prompt_values) + own_weights @ own_values
        return attended.reshape(rows, 1, heads, -1)

    def _own_scores(self, query: Tensor, keys: Tensor) -> Tensor:
        return query @ keys.mT

    def _append(self, layer: int, *new: Tensor) -> list[Tensor]:
        pair = self._own.setdefault(layer, [tensor[:, :, :0] for tensor in new])
        for index, tensor in enumerate(new):
            capacity = pair[index].shape[2]
            if capacity < self._length:
                added = min(max(_GROWTH, capacity), self._max_length - capacity)
                pair[index] = torch.nn.functional.pad(pair[index], (0, 0, 0, added))
            pair[index][:, :, self._length - 1] = tensor[:, :, 0]
        return [tensor[:, :, : self._length] for tensor in pair]

    def _by_prompt(self, tensor: Tensor) -> Tensor:
        """[rows, kv heads, n, x] to [prompts, kv heads, seats * n, x], so that a prompt's keys are read once."""
        seated = tensor.index_select(0, self._row_in_seat).unflatten(0, (-1, self._seats))
        return seated.transpose(1, 2).flatten(2, 3)

    def _by_row(self, tensor: Tensor) -> Tensor:
        return (
            tensor.unflatten(2, (self._seats, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._seat_of_row)
        )

    def _seat_rows(self) -> None:
        members: dict[int, list[int]] = {prompt: [] for prompt in self._prompts}
        for row, sequence in enumerate(self.sequences):
            members[self._owner[sequence]].append(row)
        self._seats = max(map(len, members.values()), default=0)
        # An empty seat computes row 0 again, and nobody reads the result.
        row_in_seat, seat_of_row = [0] * (self._seats * len(members)), [0] * len(self.sequences)
        for place, rows in enumerate(members.values()):
            for seat, row in enumerate(rows, start=place * self._seats):
                row_in_seat[seat], seat_of_row[row] = row, seat
        self._row_in_seat = torch.tensor(row_in_seat, dtype=torch.long, device=self._device)
        self._seat_of_row = torch.tensor(seat_of_row, dtype=torch.long, device=self._device)

    def _drop_finished_prompts(self) -> None:
        live = {self._owner[sequence] for sequence in self.sequences}
        places = [place for place, prompt in enumerate(self._prompts) if prompt in live]
        if len(places) < len(self._prompts):
            self._prompts = [self._prompts[place] for place in places]
            self._padding = self._padding[places]
            for pair in self._prompt.values():
                pair[:] = [tensor[places] for tensor in pair]
