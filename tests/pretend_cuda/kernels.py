"""CPU versions of the operators that only CUDA has.

The trainer's own variable-length kernel runs unchanged, down to `aten._flash_attention_forward`. That private
operator and its backward get CPU implementations here, which share no code with the trainer's `plain_kernel`.
"""

import itertools
from functools import partial

import torch

from tests.pretend_cuda.record import is_inside_model

aten = torch.ops.aten

_PRODUCTS_WITH_OUT_DTYPE = {
    overload
    for product in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
    for overload in (product.dtype, product.dtype_out)
}


def register_flash_attention(monitor):
    """The implementations last for as long as the returned library is kept."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in (("forward", _flash_forward), ("backward", _flash_backward)):
        operator = getattr(aten, f"_flash_attention_{name}").default
        library.impl(operator, partial(_call_by_name, monitor, f"varlen_{name}", operator, kernel), "CPU")
    return library


def cpu_kernel_for(operator):
    """The function that computes an operator whose inputs are on the device."""
    if operator in _PRODUCTS_WITH_OUT_DTYPE:
        return partial(_product, operator.overloadpacket.default)
    return _histc if operator is aten.histc.default else operator


def _product(plain, *args, out=None, **factors):
    """A matrix product with `out_dtype`: sums in fp32, and rounds only to that dtype. It has no derivative."""
    *added, left, right, out_dtype = args
    widens = out_dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
    shape = (*left.shape[:-1], right.shape[-1])
    requirements = {
        "two factors of one dtype": left.dtype == right.dtype,
        "the factors' dtype, or fp32 for fp16 and bf16 factors": widens or out_dtype == left.dtype,
        "an added tensor in one of these dtypes": all(one.dtype in (left.dtype, out_dtype) for one in added),
        "an added tensor of the result's shape": all(one.shape == shape for one in added),
        "`out` in that dtype": out is None or out.dtype == out_dtype,
    }
    if unmet := [requirement for requirement, is_met in requirements.items() if not is_met]:
        raise RuntimeError(f"A product with out_dtype needs {' and '.join(unmet)}.")
    result = plain(*(one.float() for one in (*added, left, right)), **factors).to(out_dtype)
    return result if out is None else out.copy_(result)


def _histc(values, *args, **kwargs):
    """CUDA's `histc` also accepts integers, and transformers uses that to count each expert's tokens."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


def _call_by_name(monitor, count, operator, kernel, *args, **kwargs):
    """The operators' arguments differ between versions of torch, but keep their names."""
    monitor.count(count)
    if is_inside_model():  # excludes the kernel's trial at the start of a run
        monitor.count("varlen_in_model")
    names = [argument.name for argument in operator._schema.arguments]
    return kernel(**dict(zip(names, args, strict=False)), **kwargs)


def _flash_forward(query, key, value, **options):
    output = torch.empty_like(query)
    logsumexp = torch.empty(query.shape[1], len(query))
    for queries, keys, scores, _ in _sequences(query, key, value, **options):
        values = _for_each_head(value[keys], query)
        output[queries] = torch.einsum("hqk,khw->qhw", scores.softmax(-1), values)
        logsumexp[:, queries] = scores.logsumexp(-1)
    random_state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, logsumexp, random_state, unused, query.new_empty(0)


def _flash_backward(grad_out, query, key, value, out, logsumexp, **options):
    """Uses the forward pass's output and logsumexp, as flash attention does, so errors in those are detected."""
    grad_query, grad_key, grad_value = (torch.zeros_like(tensor) for tensor in (query, key, value))

    def summed_over_group(gradient):
        return gradient.unflatten(1, (key.shape[1], -1)).sum(2)

    for queries, keys, scores, scale in _sequences(query, key, value, **options):
        weights, incoming = (scores - logsumexp[:, queries, None]).exp(), grad_out[queries].float()
        grad_weights = torch.einsum("qhw,khw->hqk", incoming, _for_each_head(value[keys], query))
        grad_scores = scale * weights * (grad_weights - (incoming * out[queries]).sum(-1).T[..., None])
        grad_query[queries] = torch.einsum("hqk,khw->qhw", grad_scores, _for_each_head(key[keys], query))
        grad_key[keys] = summed_over_group(torch.einsum("hqk,qhw->khw", grad_scores, query[queries].float()))
        grad_value[keys] = summed_over_group(torch.einsum("hqk,qhw->khw", weights, incoming))
    return grad_query, grad_key, grad_value


def _sequences(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, is_causal, scale=None, **options):
    """For each sequence: its slices of queries and keys, its masked scores [heads, queries, keys], the scale."""
    _require_valid_inputs(query, key, value, (cum_seq_q, cum_seq_k), (max_q, max_k))
    if options["dropout_p"]:
        raise NotImplementedError("The pretend flash attention has no dropout.")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    right = 0 if is_causal else right
    slices = (itertools.starmap(slice, itertools.pairwise(starts.tolist())) for starts in (cum_seq_q, cum_seq_k))
    for queries, keys in zip(*slices, strict=True):
        scores = scale * torch.einsum("qhw,khw->hqk", query[queries].float(), _for_each_head(key[keys], query))
        # The last query is aligned with the last key. A window of None or -1 has no limit.
        ahead = torch.arange(-scores.shape[2], 0) - torch.arange(-scores.shape[1], 0)[:, None]
        for distance, limit in ((-ahead, left), (ahead, right)):
            if limit is not None and limit >= 0:
                scores.masked_fill_(distance > limit, -torch.inf)
        yield queries, keys, scores, scale


def _for_each_head(grouped, query):
    return grouped.float().repeat_interleave(query.shape[1] // grouped.shape[1], dim=1)


def _require_valid_inputs(query, key, value, starts, longest):
    """A GPU raises an error for the first four requirements. For the last two, it computes wrong results."""
    requirements = {
        "inputs in fp16 or bf16": query.dtype == key.dtype == value.dtype and query.element_size() == 2,
        "starts in int32": all(one.dtype == torch.int32 for one in starts),
        "a contiguous last dimension": all(tensor.stride(-1) == 1 for tensor in (query, key, value)),
        "a head width that is a multiple of 8, up to 256": query.shape[-1] in range(8, 257, 8),
        "starts that end at the number of tokens": [int(one[-1]) for one in starts] == [len(query), len(key)],
        "no sequence longer than max_q and max_k": all(
            one.diff().max() <= limit for one, limit in zip(starts, longest, strict=True)
        ),
    }
    if unmet := [requirement for requirement, is_met in requirements.items() if not is_met]:
        raise RuntimeError(f"Flash attention needs {' and '.join(unmet)}.")
