"""Mixtures of experts and Qwen3.5's linear attention in plain torch, on vLLM's own weights and caches."""

import itertools

import torch
from torch.nn.functional import conv1d, gelu, normalize, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

_ACTIVATIONS = {"silu": silu, "gelu_tanh": lambda gate: gelu(gate, approximate="tanh")}


def fused_experts(output, states, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, *_):
    assert gate_up_bias is None and down_bias is None
    output.zero_()
    for expert in range(len(gate_up)):
        gate, up = (states @ gate_up[expert].T).chunk(2, dim=-1)
        share = (weights * (chosen == expert)).sum(-1, keepdim=True)
        output += share * ((_ACTIVATIONS[activation](gate) * up) @ down[expert].T)


def gated_delta_rule(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    """torch reads the operator's schema from these annotations."""
    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    if context.attn_metadata is None or not (batch := context.attn_metadata[layer.prefix]).num_actual_tokens:
        return
    recent_inputs, states = layer.kv_cache
    recent_inputs = recent_inputs if is_conv_state_dim_first() else recent_inputs.mT
    bounds = itertools.pairwise(batch.non_spec_query_start_loc.tolist())
    for index, (start, stop) in enumerate(itertools.islice(bounds, batch.num_decodes + batch.num_prefills)):
        slot = batch.non_spec_state_indices_tensor[index]
        if index >= batch.num_decodes and not batch.has_initial_state[index]:
            recent_inputs[slot], states[slot] = 0, 0
        inputs = torch.cat([recent_inputs[slot], mixed_qkv[start:stop].T], dim=1)
        recent_inputs[slot] = inputs[:, stop - start :]
        mixed = silu(conv1d(inputs, layer.conv1d.weight, layer.conv1d.bias, groups=len(inputs))).T
        queries, keys, values = (part[0].float() for part in layer.rearrange_mixed_qkv(mixed))
        copies = values.shape[1] // keys.shape[1]
        queries, keys = (normalize(one, dim=-1).repeat_interleave(copies, dim=1) for one in (queries, keys))
        decays = (-layer.A_log.float().exp() * softplus(a[start:stop].float() + layer.dt_bias)).exp()
        state = states[slot].float()  # [heads, value width, key width]
        for step, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
            state = state * decays[step, :, None, None]
            error = (value - (state @ key[..., None])[..., 0]) * b[start + step].float().sigmoid()[:, None]
            state = state + error[..., None] * key[:, None]
            core_attn_out[start + step] = (state @ query[..., None])[..., 0] * query.shape[-1] ** -0.5
        states[slot] = state


def install():
    for name in ("gelu_quick", "gelu_new", "gelu_fast"):  # looked up when a layer is made, and then never called
        setattr(torch.ops._C, name, None)
    cpu_moe.cpu_fused_moe = fused_experts
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _isa: weight
    cpu_moe.CPUUnquantizedExperts._pad_moe_intermediate = lambda _experts, _layer: None
    gdn_attention.cpu_gdn_attention_core = gated_delta_rule
