"""The variable-length attention kernels for CUDA. Each kernel is tested on this GPU before it is used."""

import importlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from vlm_grpo.core.findings import Finding, describe
from vlm_grpo.models.varlen import Kernel, Spans, shared_prompt_spans

_TOLERANCE = 0.03  # relative error: about 0.003 from bfloat16 rounding, and over 0.1 from a wrong mask


def flash_attn_kernel(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None) -> Tensor:
    attend = importlib.import_module("flash_attn").flash_attn_varlen_func
    return attend(query, key, value, *_lengths(spans), softmax_scale=scale, causal=spans.causal)


def torch_kernel(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None) -> Tensor:
    """torch's own FlashAttention-2, which supports grouped heads and has a backward pass.

    This is the operator behind `varlen_attn`. That function changes its arguments between releases, and in 2.14 it
    sends long sequences to cuDNN, which builds a plan for every new shape.
    """
    options = {"dropout_p": 0.0, "is_causal": spans.causal, "return_debug_mask": False, "scale": scale}
    return torch.ops.aten._flash_attention_forward(query, key, value, *_lengths(spans), **options)[0]


def plain_kernel(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None) -> Tensor:
    """The reference implementation for the other kernels. It computes one sequence at a time."""
    outputs, group = [], query.shape[1] // key.shape[1]
    bounds = (itertools.pairwise(starts.tolist()) for starts in (spans.query_starts, spans.key_starts))
    for (first, end), (first_key, keys_end) in zip(*bounds, strict=True):
        keys, values = (tensor[first_key:keys_end].repeat_interleave(group, dim=1) for tensor in (key, value))
        scores = torch.einsum("qhw,khw->hqk", query[first:end], keys) * (scale or query.shape[-1] ** -0.5)
        if spans.causal:
            future = torch.ones_like(scores, dtype=torch.bool).triu(len(keys) - (end - first) + 1)
            scores = scores.masked_fill(future, -torch.inf)
        outputs.append(torch.einsum("hqk,khw->qhw", scores.softmax(-1), values))
    return torch.cat(outputs)


def choose_kernel(device: torch.device, report: Callable[[Finding], None]) -> Kernel | None:
    obstacles = []
    for name, kernel in (("flash-attn", flash_attn_kernel), ("torch", torch_kernel)):
        if (obstacle := obstacle_to(kernel, device)) is None:
            return kernel
        obstacles.append(f"{name}: {obstacle}")
    message = (
        f"No variable-length attention kernel works here ({'; '.join(obstacles)}), "
        "so sdpa runs on one prompt at a time."
    )
    fix = "Both kernels need an Ampere or newer GPU. `vlm-grpo env` checks the installation."
    report(Finding("note", "kernel-fallback", message, fix))
    return None


@cache
def obstacle_to(kernel: Kernel, device: torch.device) -> str | None:
    """Why the kernel cannot be used, or None if it works.

    The test runs the forward and backward pass, with inputs like those of a language model and of a vision tower.
    """
    shared, _ = shared_prompt_spans([(150, [1, 9, 70]), (5, [4])], device)
    # Windows that fit one of the kernel's blocks, and windows that span several.
    short, long = (
        replace(shared_prompt_spans([(size, []), (16, []), (size, [])], device)[0], causal=False)
        for size in (64, 200)
    )
    for spans, heads in ((shared, (2, 128)), (short, (4, 80)), (long, (4, 80))):
        try:
            found = _trial(kernel, spans, *heads, torch.bfloat16)
        except (ImportError, OSError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            return describe(error, 150)
        for ours, expected in zip(found, _trial(plain_kernel, spans, *heads, torch.float32), strict=True):
            if not (ours - expected).norm() <= _TOLERANCE * expected.norm():
                return "its results are wrong"
    return None


@torch.enable_grad()
def _trial(kernel: Kernel, spans: Spans, kv_heads: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    queries, keys = int(spans.query_starts[-1]), int(spans.key_starts[-1])
    generator = torch.Generator().manual_seed(0)
    *inputs, gradient = (
        torch.randn(*shape, width, generator=generator)
        .bfloat16()
        .to(spans.key_starts.device, dtype)
        .requires_grad_()
        for shape in ((queries, 4), (keys, kv_heads), (keys, kv_heads), (queries, 4))
    )
    output = kernel(inputs[0], inputs[1], inputs[2], spans, 0.15)
    return [tensor.detach().float().cpu() for tensor in (output, *torch.autograd.grad(output, inputs, gradient))]


def _lengths(spans: Spans) -> tuple[Tensor, Tensor, int, int]:
    return spans.query_starts, spans.key_starts, spans.longest_query, spans.longest_key
