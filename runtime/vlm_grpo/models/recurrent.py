"""Shares a prompt through Qwen3.5's linear-attention layers (Gated DeltaNet).

Such a layer carries a state from token to token, so no mask can separate the sequences of a packed row. Instead,
the layer hands its recurrence to the pass's `AttentionPlan`, which sets each sequence's starting state.
"""

import copy
import sys
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

_CHUNK = 64  # transformers' default chunk size
_NORM_EPSILON = 1e-6  # as in transformers and flash-linear-attention


class RecurrentState(NamedTuple):
    window: Tensor  # the convolution's last inputs: [sequences, kernel size - 1, channels]
    matrix: Tensor  # [sequences, value heads, key width, value width], in fp32

    def repeated(self, count: int) -> "RecurrentState":
        """The state of one sequence, as the start of `count` sequences. Their gradients add up in the original."""
        return RecurrentState(*(part.expand(count, *part.shape[1:]) for part in self))


class DeltaRule:
    """The part of one layer that depends on earlier tokens: a causal convolution, then the gated delta rule.

    Its inputs are [sequences, tokens, channels + 2 * value heads]. The last two parts are the two gates.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        # transformers' functions call flash-linear-attention and causal-conv1d if those are installed.
        self._kernels = sys.modules[type(layer).__module__]
        self._weight, self._bias = layer.conv1d.weight.squeeze(1), layer.conv1d.bias
        self._log_decay_rate, self._decay_bias = layer.A_log, layer.dt_bias
        # Of the inputs: the queries, the keys, the values and the two gates.
        self._widths = [layer.key_dim, layer.key_dim, layer.value_dim, layer.num_v_heads, layer.num_v_heads]

    def by_heads(self, inputs: Tensor, count: int) -> Tensor:
        """Divides the heads into `count` parts: from [tokens, inputs] to [count, tokens, inputs of one part]."""
        parts = inputs.split(self._widths, dim=-1)
        return torch.cat([part.unflatten(-1, (count, -1)) for part in parts], dim=-1).transpose(0, 1)

    def of_heads(self, index: int, count: int) -> "DeltaRule":
        """The rule for one of the parts that `by_heads` returns. The heads do not depend on each other."""

        def own_channels(weight: Tensor) -> Tensor:
            return torch.cat([part.chunk(count)[index] for part in weight.split(self._widths[:3])])

        own = copy.copy(self)
        own._weight, own._bias = (
            own_channels(self._weight),
            None if self._bias is None else own_channels(self._bias),
        )
        own._log_decay_rate, own._decay_bias = (
            one.chunk(count)[index] for one in (own._log_decay_rate, own._decay_bias)
        )
        own._widths = [width // count for width in self._widths]
        return own

    def run(
        self, inputs: Tensor, start: RecurrentState | None, keeps_state: bool
    ) -> tuple[Tensor, RecurrentState]:
        """Returns [sequences, tokens, value heads, value width], and the final state if `keeps_state`."""
        mixed, decay, beta = self._split(inputs)
        (count, length, channels), overlap = mixed.shape, self._weight.shape[1] - 1
        mixed = torch.cat([start.window if start else mixed.new_zeros(count, overlap, channels), mixed], dim=1)
        convolved = self._kernels.causal_conv1d_fn(
            mixed.mT, self._weight, self._bias, activation=self._layer.activation
        )
        # The reference implementation pads each sequence to a whole chunk, which doubles a short reply's cost.
        options = {"chunk_size": min(_CHUNK, length)} if inputs.is_cpu else {}
        query, key, value = self._heads(convolved.mT[:, overlap:])
        outputs, matrix = self._kernels.torch_chunk_gated_delta_rule(
            query,
            key,
            value,
            g=decay,
            beta=beta,
            initial_state=start.matrix if start else None,
            output_final_state=keeps_state,
            use_qk_l2norm_in_kernel=True,
            **options,
        )
        return outputs, RecurrentState(mixed[:, length:], matrix)

    def step(self, inputs: Tensor, state: RecurrentState, is_active: Tensor) -> Tensor:
        """Runs one token per sequence, and updates `state` in place for the active sequences."""
        mixed, decay, beta = self._split(inputs)
        is_active = is_active[:, None, None]
        mixed = torch.cat([state.window, mixed], dim=1)
        state.window.copy_(torch.where(is_active, mixed[:, 1:], state.window))
        convolved = (mixed.float() * self._weight.T).sum(dim=1, keepdim=True)
        convolved = convolved if self._bias is None else convolved + self._bias
        query, key, value = self._heads(ACT2FN[self._layer.activation](convolved))
        pair = torch.stack([key[:, 0], query[:, 0]], dim=2)
        pair = pair * (pair.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
        rows, heads = len(inputs), self._layer.num_v_heads
        pair = pair[:, :, None].expand(-1, -1, heads // pair.shape[1], -1, -1).reshape(rows, heads, 2, -1)
        key, query = pair.split(1, dim=2)
        kept, beta = ((gate * is_active).view(rows, heads, 1, 1) for gate in (decay, beta))
        kept = kept.exp()
        # The state is large, so one product reads it for both the key and the query.
        stored, recalled = (pair @ state.matrix * kept).split(1, dim=2)
        correction = (value.transpose(1, 2) - stored) * beta
        state.matrix.mul_(kept).addcmul_(key.mT, correction)
        outputs = recalled + (query * key).sum(-1, keepdim=True) * correction
        return (outputs * query.shape[-1] ** -0.5).transpose(1, 2).to(inputs.dtype)

    def _split(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The convolution's input, the logarithm of the state's decay, and the strength of the update."""
        mixed, a, b = inputs.split([sum(self._widths[:3]), *self._widths[3:]], dim=-1)
        decay = -self._log_decay_rate.float().exp() * functional.softplus(a.float() + self._decay_bias)
        return mixed, decay, b.sigmoid()

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        layer = self._layer
        query, key, value = convolved.split(self._widths[:3], dim=-1)
        return (
            query.unflatten(-1, (-1, layer.head_k_dim)),
            key.unflatten(-1, (-1, layer.head_k_dim)),
            value.unflatten(-1, (-1, layer.head_v_dim)),
        )


def use_planned_recurrence(model: Any) -> None:
    for name, module in model.named_modules():
        if name.endswith(".linear_attn"):
            module.forward = MethodType(_forward, module)


def recurrent_state_bytes(text_config: Any) -> int:
    """The size of one sequence's states in all layers."""
    layers = list(getattr(text_config, "layer_types", None) or ()).count("linear_attention")
    if not layers or not hasattr(text_config, "linear_num_value_heads"):
        return 0
    values = text_config.linear_num_value_heads * text_config.linear_value_head_dim
    channels = values + 2 * text_config.linear_num_key_heads * text_config.linear_key_head_dim
    return 4 * layers * (values * text_config.linear_key_head_dim + channels * text_config.linear_conv_kernel_dim)


def _forward(
    layer: Any, hidden_states: Tensor, *arguments: Any, attention_plan: Any = None, **options: Any
) -> Tensor:
    if attention_plan is None:
        return type(layer).forward(layer, hidden_states, *arguments, **options)
    parts = [project(hidden_states) for project in (layer.in_proj_qkv, layer.in_proj_a, layer.in_proj_b)]
    outputs = attention_plan.recur(layer.layer_idx, DeltaRule(layer), torch.cat(parts, dim=-1))
    gate = layer.in_proj_z(hidden_states).reshape(-1, layer.head_v_dim)
    outputs = layer.norm(outputs.reshape(-1, layer.head_v_dim), gate)
    return layer.out_proj(outputs.reshape(*hidden_states.shape[:2], -1))
