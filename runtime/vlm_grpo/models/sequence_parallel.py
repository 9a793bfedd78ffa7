"""Sequence parallelism (Ulysses): a team of ranks divides the tokens of one packed row.

Outside attention, each rank has a slice of the tokens. For attention, the ranks exchange their slices so that each
has all tokens for some of the heads. The row's plan of shared prompts therefore applies unchanged.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vlm_grpo.core.findings import InputError
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.masks import AttentionPattern
from vlm_grpo.models.packing import PackedRow
from vlm_grpo.models.recurrent import DeltaRule

# The language model's inputs that have one entry per token, with the axis of the tokens.
_TOKEN_AXES = {
    "input_ids": 1,
    "inputs_embeds": 1,
    "per_layer_inputs": 1,
    "visual_pos_masks": 1,
    "position_ids": -1,
}


@dataclass(frozen=True)
class Team:
    """All ranks of the team call each method together."""

    group: Any
    rank: int
    size: int
    device: torch.device

    def own_tokens(self, length: int) -> Tensor:
        """The indices of this rank's tokens. All slices are equally long, so the last token is repeated."""
        each = math.ceil(length / self.size)
        return torch.arange(self.rank * each, (self.rank + 1) * each).clamp(max=length - 1)

    def add_up(self, values: Tensor) -> Tensor:
        """Every rank computes the same loss from the sum, so a rank's part gets that loss's gradient as it is."""
        return _Sum.apply(values, self.group)

    def largest(self, numbers: list[Any]) -> list[Any]:
        values = torch.tensor(numbers, dtype=torch.long, device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values.tolist()

    def exchange(self, parts: Tensor) -> Tensor:
        """Sends `parts[n]` to rank n. In the result, entry n comes from rank n."""
        return _AllToAll.apply(parts, self.group)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class SplitRow:
    """The attention plan of one rank's slice of a row."""

    def __init__(self, row: PackedRow, team: Team) -> None:
        self._row, self._team, self._length = row, team, row.input_ids.shape[1]
        self._tokens = team.own_tokens(self._length).to(team.device)

    def own_predictors(self, predictors: Tensor) -> tuple[Tensor, Tensor]:
        """Which of these indices of the row lie in this rank's slice, and where in the slice they are."""
        each = len(self._tokens)
        own = (predictors // each == self._team.rank).nonzero()[:, 0]
        return own, predictors[own] % each

    def own_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        own = {
            name: inputs[name].index_select(axis, self._tokens)
            for name, axis in _TOKEN_AXES.items()
            if inputs.get(name) is not None
        }
        if "visual_pos_masks" in own:  # each deepstack tensor has a row for every image token
            rows = (inputs["visual_pos_masks"][0].cumsum(0) - 1)[self._tokens][own["visual_pos_masks"][0]]
            own["deepstack_visual_embeds"] = [
                one.index_select(0, rows) for one in inputs["deepstack_visual_embeds"]
            ]
        return inputs | own

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, pattern: AttentionPattern
    ) -> Tensor:
        size = self._team.size
        if key.shape[1] < size:
            key, value = (one.repeat_interleave(size // one.shape[1], dim=1) for one in (key, value))
        by_rank = (one[0].unflatten(0, (size, -1)).transpose(1, 2) for one in (query, key, value))
        query, key, value = (self._to_heads(parts).transpose(0, 1)[None] for parts in by_rank)
        return self._to_tokens(self._row.attend(layer, query, key, value, scale, pattern))

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        own_inputs = self._to_heads(rule.by_heads(inputs[0], self._team.size))
        own_rule = rule.of_heads(self._team.rank, self._team.size)
        return self._to_tokens(self._row.recur(layer, own_rule, own_inputs[None]))

    def _to_heads(self, parts: Tensor) -> Tensor:
        """From [ranks, own tokens, ...] to [all tokens, ...] of this rank's heads."""
        return self._team.exchange(parts).flatten(0, 1)[: self._length]

    def _to_tokens(self, outputs: Tensor) -> Tensor:
        """From [1, all tokens, own heads, width] to [1, own tokens, all heads, width]."""
        padding = self._team.size * len(self._tokens) - self._length
        parts = torch.nn.functional.pad(outputs[0], (0, 0, 0, 0, 0, padding)).unflatten(0, (self._team.size, -1))
        return self._team.exchange(parts).transpose(0, 1).flatten(1, 2)[None]


def split_rows_in(model: Any) -> None:
    """The model embeds the complete row, with its images. Its language model then keeps only this rank's slice."""

    def keep_own(_module: Any, arguments: Any, inputs: dict[str, Any]) -> Any:
        plan = inputs.get("attention_plan")
        return (arguments, plan.own_inputs(inputs)) if isinstance(plan, SplitRow) else None

    model.get_decoder().register_forward_pre_hook(keep_own, with_kwargs=True)


def sequence_parallel_sizes(family: ModelFamily) -> list[int]:
    """A size must divide the query heads. It must also divide the key heads, or be a multiple of them."""
    if family.prompt_sharing_obstacle or not (family.shares_media or not family.media_kinds):
        return [1]
    text = family.config.get_text_config()
    sizes = list(range(1, text.num_attention_heads + 1))
    for layer in text.per_layer_config:
        heads = layer.num_attention_heads
        keys, recurrent = (
            getattr(layer, "num_key_value_heads", None) or heads,
            getattr(layer, "linear_num_key_heads", 0),
        )
        sizes = [n for n in sizes if not (heads % n or recurrent % n or (keys % n and n % keys))]
    return sizes


def require_sequence_parallel(family: ModelFamily, size: int) -> None:
    if size > 1 and size not in (sizes := sequence_parallel_sizes(family)):
        reason = family.prompt_sharing_obstacle or "its attention heads cannot be divided in that way"
        message = f"This {family.config.model_type} model cannot use sequence_parallel_size {size}: {reason}."
        raise InputError("setting-unsupported", message, f"The sizes that work: {', '.join(map(str, sizes))}.")
