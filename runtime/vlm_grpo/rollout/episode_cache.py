"""Keys and values that last from turn to turn: one copy of each prompt's, and each episode's own."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlm_grpo.models.causal import attend_causally
from vlm_grpo.models.masks import AttentionPattern, attend_masked
from vlm_grpo.rollout.decode_cache import DecodeCache, PromptRecorder
from vlm_grpo.rollout.group import Completion


@dataclass
class Past:
    """Of one episode."""

    prompt: int  # its place in the recorder
    next_position: int
    own: dict[int, list[Tensor]] = field(default_factory=dict)  # keys and values, [kv heads, tokens, width]

    def __len__(self) -> int:
        return next((keys.shape[1] for keys, _ in self.own.values()), 0)


@dataclass(frozen=True)
class ObservationPlan:
    """The attention plan of a row of observations. Each attends to its episode's past, and is added to it."""

    prompts: PromptRecorder
    pasts: Sequence[Past]
    lengths: list[int]
    is_image: Tensor  # of each token of the row, on the host

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, pattern: AttentionPattern
    ) -> Tensor:
        outputs = []
        parts = (tensor[0].split(self.lengths, dim=1) for tensor in (query, key, value))
        for past, is_image, queries, *new in zip(
            self.pasts, self.is_image.split(self.lengths), *parts, strict=True
        ):
            earlier = past.own.get(layer) or [tensor[:, :0] for tensor in new]
            past.own[layer] = [torch.cat([a.to(b.dtype), b], dim=1) for a, b in zip(earlier, new, strict=True)]
            keys, values = (
                torch.cat([kept[past.prompt].transpose(0, 1), own], dim=1)[None]
                for kept, own in zip(self.prompts.by_layer[layer], past.own[layer], strict=True)
            )
            if pattern.is_causal_for(keys.shape[2], bool(is_image.any())):
                attended = attend_causally(queries[None], keys, values, scale)
            else:
                mask = pattern.mask(is_image[None].to(keys.device), keys.shape[2] - len(is_image))
                attended = attend_masked(queries[None], keys, values, mask, scale)
            outputs.append(attended[0].transpose(0, 1))
        return torch.cat(outputs)[None]


class TurnCache(DecodeCache):
    """Decodes one turn. It takes over the pasts, padded on the left, and hands each back when its row ends."""

    def __init__(
        self, prompts: PromptRecorder, pasts: Sequence[Past], turns: Sequence[Completion], max_length: int
    ) -> None:
        counts = {prompt: len(list(run)) for prompt, run in itertools.groupby(past.prompt for past in pasts)}
        live = PromptRecorder()
        live.has_windows = prompts.has_windows
        for layer, (keys, values) in prompts.by_layer.items():
            live.by_layer[layer] = ([keys[prompt] for prompt in counts], [values[prompt] for prompt in counts])
        self._longest = longest = max(map(len, pasts))
        super().__init__(live, list(counts.values()), longest + max_length)
        self._pasts, self._turns, self._starts = pasts, turns, [longest - len(past) for past in pasts]
        self._length = self._capacity = longest
        self._gaps = torch.tensor(self._starts, device=self._device)
        for layer in list(pasts[0].own):
            rows = [
                [pad(tensor, (0, 0, gap, 0)) for tensor in past.own.pop(layer)]
                for past, gap in zip(pasts, self._starts, strict=True)
            ]
            own_keys, own_values = (torch.stack(tensors) for tensors in zip(*rows, strict=True))
            self._own[layer] = [own_keys.float(), own_values]

    def keep(self, alive: Sequence[bool]) -> list[int]:
        for row, sequence in enumerate(self.sequences):
            if not alive[row]:
                # In a burst, the row may have run on past its end.
                used = slice(self._starts[sequence], self._longest + len(self._turns[sequence].token_ids) - 1)
                self._pasts[sequence].own = {
                    layer: [tensor[row, :, used].clone() for tensor in pair] for layer, pair in self._own.items()
                }
        return super().keep(alive)
