"""The cache for decoding. It stores each prompt's keys once, and each live sequence's own keys separately."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from vlm_grpo.models.masks import CAUSAL, AttentionPattern
from vlm_grpo.models.packing import PackedRow
from vlm_grpo.models.recurrent import DeltaRule, RecurrentState


@dataclass
class PromptRecorder:
    """The attention plan of a prefill: it runs as its row does, and keeps each prompt's keys and states."""

    row: PackedRow = field(init=False)
    by_layer: dict[int, tuple[list[Tensor], list[Tensor]]] = field(default_factory=dict)  # keys and values
    states: dict[int, list[RecurrentState]] = field(default_factory=dict)
    has_windows: bool = False  # whether any layer has a sliding window

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, pattern: AttentionPattern
    ) -> Tensor:
        self.has_windows |= pattern.window is not None
        starts = [end + 1 for end in self.row.prompt_ends[:-1]]
        for kept, tensor in zip(self.by_layer.setdefault(layer, ([], [])), (key, value), strict=True):
            kept.extend(tensor[0].transpose(0, 1).tensor_split(starts))
        return self.row.attend(layer, query, key, value, scale, pattern)

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        outputs, states = self.row.recur_with_states(rule, inputs)
        # The window is a view of the complete prompt's inputs, which must not stay in memory.
        self.states.setdefault(layer, []).extend(one._replace(window=one.window.clone()) for one in states)
        return outputs

    def of_prompts(self, prompts: Sequence[int]) -> "PromptRecorder":
        return PromptRecorder(
            {
                layer: ([keys[prompt] for prompt in prompts], [values[prompt] for prompt in prompts])
                for layer, (keys, values) in self.by_layer.items()
            },
            {layer: [states[prompt] for prompt in prompts] for layer, states in self.states.items()},
            self.has_windows,
        )


def key_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Qwen's attention scores reach the hundreds, where bfloat16 has steps of 1 or more, so scores need fp32.

    Only CUDA can multiply bfloat16 matrices into an fp32 result. Other devices must keep the keys in fp32.
    """
    return dtype if device.type == "cuda" and torch.version.hip is None else torch.float32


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

    `add` and `keep` change the rows. After either, call `fix_shapes` before the next step.
    """

    def __init__(self, device: torch.device) -> None:
        self.sequences: list[int] = []
        self._device = device
        self._prompt_of: list[int] = []  # by sequence, including the finished ones
        self._prompt_lengths: list[int] = []  # by prompt, including the finished ones
        self._prompts: list[int] = []  # the prompts whose keys are in `_prompt`
        self._prompt: dict[int, list[Tensor]] = {}  # keys and values, [prompts, kv heads, longest, width]
        self._own: dict[int, list[Tensor]] = {}  # keys and values, [rows, kv heads, capacity, width]
        self._states: dict[int, list[Tensor]] = {}  # the parts of each recurrent layer's state, [rows, ...]
        self._has_windows = False

    def earlier_tokens(self, sequence: int) -> int:
        """The number of the sequence's own tokens that were in the cache before this reply."""
        return 0

    def count_prompts(self, sequences: Sequence[int]) -> int:
        return len({self._prompt_of[sequence] for sequence in sequences})

    def add(self, recorder: PromptRecorder, counts: Sequence[int]) -> list[int]:
        """Adds `counts` rows for each prompt, and returns their sequences. The recorder is emptied."""
        prompts = range(len(self._prompt_lengths), len(self._prompt_lengths) + len(counts))
        added = list(range(len(self._prompt_of), len(self._prompt_of) + sum(counts)))
        self._prompt_of += [prompt for prompt, count in zip(prompts, counts, strict=True) for _ in range(count)]
        self._prompt_lengths += map(len, next(iter(recorder.by_layer.values()))[0])
        self._has_windows |= recorder.has_windows
        live = {self._prompt_of[sequence] for sequence in self.sequences}
        places = [place for place, prompt in enumerate(self._prompts) if prompt in live]
        self._prompts = [*(self._prompts[place] for place in places), *prompts]
        self.sequences += added
        longest = max(self._prompt_lengths[prompt] for prompt in self._prompts)
        while recorder.by_layer:  # one layer at a time, so that only one layer is ever held twice
            layer, recorded = recorder.by_layer.popitem()
            keys, values = (pad_sequence(parts, batch_first=True).transpose(1, 2) for parts in recorded)
            new = [_resized(one, longest) for one in (keys.to(key_dtype(keys.dtype, self._device)), values)]
            if places:
                old = (_resized(one[places], longest) for one in self._prompt[layer])
                self._prompt[layer] = [torch.cat(pair) for pair in zip(old, new, strict=True)]
                self._own[layer] = [pad(one, (0, 0, 0, 0, 0, 0, 0, len(added))) for one in self._own[layer]]
            else:
                self._prompt[layer] = [one.contiguous() for one in new]
                self._own[layer] = [one.new_zeros(len(added), one.shape[1], 0, one.shape[3]) for one in new]
        while recorder.states:
            layer, states = recorder.states.popitem()
            starts = [state.repeated(count) for state, count in zip(states, counts, strict=True)]
            earlier = [self._states[layer]] if places else []
            self._states[layer] = [torch.cat(parts) for parts in zip(*earlier, *starts, strict=True)]
        return added

    def keep(self, alive: Sequence[bool]) -> list[int]:
        """Drops finished rows, and returns the old index of each remaining row. The last rows fill the gaps."""
        count = sum(alive)
        order = list(range(count))
        if count == len(alive):
            return order
        gaps = [row for row in order if not alive[row]]
        movers = [row for row in range(count, len(alive)) if alive[row]]
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        targets, sources = (torch.tensor(rows, dtype=torch.long, device=self._device) for rows in (gaps, movers))
        for tensors in (*self._own.values(), *self._states.values()):
            for index, tensor in enumerate(tensors):
                tensor[targets] = tensor[sources]
                tensors[index] = tensor[:count]
        self.sequences = [self.sequences[row] for row in order]
        return order

    def fix_shapes(self, lengths: Sequence[int], span: int) -> None:
        """Every shape and memory address stays constant from here until the next `add`, `keep` or `fix_shapes`.

        `lengths` are the numbers of own tokens in the rows. No row may reach `span` tokens.
        """
        self._drop_finished_prompts()
        for tensors in self._own.values():
            if tensors[0].shape[2] < span:
                tensors[:] = [_resized(tensor, span) for tensor in tensors]
        self._next = torch.tensor(lengths, device=self._device)[:, None, None]  # the column that each row writes
        self._columns = torch.arange(span, device=self._device)
        of_prompts = torch.tensor([self._prompt_lengths[prompt] for prompt in self._prompts], device=self._device)
        prompt_columns = torch.arange(next(iter(self._prompt.values()))[0].shape[2], device=self._device)
        padding = _additive_mask(prompt_columns >= of_prompts[:, None])
        rows_by_prompt: dict[int, list[int]] = {prompt: [] for prompt in self._prompts}
        for row, sequence in enumerate(self.sequences):
            rows_by_prompt[self._prompt_of[sequence]].append(row)
        # Gemma 4's layers differ in their number of kv heads.
        head_counts = {keys.shape[1] for keys, _ in self._prompt.values()}
        self._slots = {count: _slots(list(rows_by_prompt.values()), count, padding) for count in head_counts}
        if self._has_windows:
            of_rows = of_prompts.new_tensor([self._prompt_lengths[self._prompt_of[one]] for one in self.sequences])
            own = self._columns.expand(len(of_rows), -1)
            # [rows, 1, prompt keys + own keys], counted from the end of the row's prompt.
            self._key_places = torch.cat([prompt_columns - of_rows[:, None], own], dim=1)[:, None]

    def begin_step(self, is_active: Tensor) -> None:
        """An inactive row has ended. It still runs, but its keys and states no longer change."""
        self._is_active = is_active
        mask = _additive_mask(self._columns > self._next)
        self._own_masks = {
            count: mask.expand(-1, count, -1).reshape(-1, 1, mask.shape[2]) for count in self._slots
        }

    def end_step(self) -> None:
        self._next.add_(self._is_active[:, None, None])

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
        span = own_mask.shape[2]
        own_keys, own_values = (
            cached.scatter_(2, self._next[..., None].expand(new.shape), new.to(cached.dtype))
            .flatten(0, 1)
            .narrow(1, 0, span)
            for cached, new in zip(self._own[layer], (key, value), strict=True)
        )
        prompt_keys, prompt_values = (tensor.flatten(0, 1) for tensor in self._prompt[layer])
        query = query.to(own_keys.dtype).reshape(rows * kv_heads, -1, width)
        prompt_scores = _scores(slots.by_prompt(query), prompt_keys, slots.prompt_mask, scale)
        scores = torch.cat([slots.by_row(prompt_scores), _scores(query, own_keys, own_mask, scale)], dim=-1)
        if pattern.window:
            has_left_window = self._key_places <= self._next - pattern.window
            scores.view(rows, heads, -1).masked_fill_(has_left_window, -torch.inf)
        weights = scores.softmax(-1).to(value.dtype)
        prompt_weights, own_weights = weights.split_with_sizes([prompt_keys.shape[1], span], dim=-1)
        attended = slots.by_row(torch.bmm(slots.by_prompt(prompt_weights), prompt_values))
        return attended.baddbmm_(own_weights, own_values).view(rows, 1, heads, -1)

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        return rule.step(inputs, RecurrentState(*self._states[layer]), self._is_active)

    def _drop_finished_prompts(self) -> None:
        live = {self._prompt_of[sequence] for sequence in self.sequences}
        places = [place for place, prompt in enumerate(self._prompts) if prompt in live]
        if len(places) < len(self._prompts):
            self._prompts = [self._prompts[place] for place in places]
            longest = max(self._prompt_lengths[prompt] for prompt in self._prompts)
            for tensors in self._prompt.values():
                tensors[:] = [tensor[places, :, :longest] for tensor in tensors]


def _scores(query: Tensor, keys: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The attention scores in fp32."""
    if keys.dtype == torch.float32:
        return torch.baddbmm(mask, query, keys.mT, alpha=scale)
    return torch.add(mask, torch.bmm(query, keys.mT, out_dtype=torch.float32), alpha=scale)


def _additive_mask(is_hidden: Tensor) -> Tensor:
    return torch.zeros_like(is_hidden, dtype=torch.float32).masked_fill_(is_hidden, -torch.inf)


def _resized(tensor: Tensor, tokens: int) -> Tensor:
    """Pads or cuts [rows, kv heads, tokens, width] to that number of tokens."""
    return pad(tensor, (0, 0, 0, tokens - tensor.shape[2])) if tokens > tensor.shape[2] else tensor[:, :, :tokens]


def _slots(rows_by_prompt: list[list[int]], kv_heads: int, padding: Tensor) -> _Slots:
    count = max(map(len, rows_by_prompt))
    # An empty slot computes row 0 again, and the result is ignored.
    row_in_slot = [0] * (len(rows_by_prompt) * kv_heads * count)
    slot_of_row = [0] * (sum(map(len, rows_by_prompt)) * kv_heads)
    for block, (rows, head) in enumerate(itertools.product(rows_by_prompt, range(kv_heads))):
        for slot, row in enumerate(rows, start=block * count):
            row_in_slot[slot], slot_of_row[row * kv_heads + head] = row * kv_heads + head, slot
    return _Slots(
        count,
        torch.tensor(row_in_slot, device=padding.device),
        torch.tensor(slot_of_row, device=padding.device),
        padding.repeat_interleave(kv_heads, dim=0)[:, None],
    )
