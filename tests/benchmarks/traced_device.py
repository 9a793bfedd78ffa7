"""Runs the trainer's code on the meta device, and counts live bytes, kernels and a roofline time.

Meta tensors have no values. So integer and boolean tensors that come from the host stay on the host, where the
code can read token ids, image grids and masks. Any other value that the code reads is 1.

The time of a kernel is its bytes over the bandwidth or its operations over the throughput, whichever is longer,
plus a launch cost. Python and the arithmetic of attention are left out. The allocator's rounding and cache, and
the workspaces of libraries, are not seen.
"""

import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from vlm_grpo.distributed.pinned import PinnedTensors

aten = torch.ops.aten
META = torch.device("meta")
# An H100: bytes per second, operations per second in bf16 and in fp32, and seconds per launch.
BANDWIDTH, HALF_RATE, FULL_RATE, LAUNCH = 2.8e12, 650e12, 40e12, 1.5e-6
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # these need the values of a boolean mask
_LAYOUTS = {}


@dataclass
class Cost:
    peak_gb: float = 0.0
    kernels: int = 0
    seconds: float = 0.0
    received: int = 0  # bytes, in collectives between devices


class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self._costs, self._storages = 0, [], weakref.WeakSet()

    @contextmanager
    def measuring(self):
        self._costs.append(cost := Cost(self.live / 1e9))
        try:
            yield cost
        finally:
            self._costs.pop()

    def hold(self, tensor):
        """Counts the tensor's storage until it is freed. Returns whether the storage is new."""
        storage = tensor.untyped_storage()
        if storage in self._storages:
            return False
        self._storages.add(storage)
        self.live += storage.nbytes()
        weakref.finalize(storage, self._release, storage.nbytes())
        return True

    def _release(self, size):
        self.live -= size

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operator._schema.name.partition("::")[2]
        inputs = _tensors((args, kwargs))
        if operator.namespace == "c10d":
            sizes = [tensor.nbytes for tensor in inputs]
            for cost in self._costs:  # a gather or a scatter leaves out this rank's own part
                cost.received += max(sizes) - min(sizes) or max(sizes)
            return operator(*args, **kwargs)
        for cost in self._costs if name == "all_gather_into_tensor" else ():  # DTensor's own gather
            cost.received += args[0].nbytes * (args[1] - 1)
        if not any(tensor.is_meta for tensor in inputs):
            dtype = kwargs.get("dtype") or (inputs[0].dtype if inputs else torch.float32)
            is_range = name == "arange" and not kwargs.get("dtype") and all(isinstance(one, int) for one in args)
            if kwargs.get("device") == META and (is_range or _has_values(dtype)) and "empty" not in name:
                kwargs["device"] = torch.device("cpu")
        elif name == "_local_scalar_dense":
            return torch.ones((), dtype=args[0].dtype).item()
        elif name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            return _on_host(args[0].shape, kwargs.get("dtype") or args[0].dtype)
        elif operator._schema.is_mutable and isinstance(args[0], torch.Tensor) and not args[0].is_meta:
            return args[0].fill_(1) if name in ("copy_", "index_copy_") and args[0].numel() < 2**16 else args[0]
        elif name not in _INDEXING and not all(tensor.is_meta for tensor in inputs):
            args, kwargs = tree_map_only(torch.Tensor, lambda one: one.to(META), (args, kwargs))
        result = _run(operator, args, kwargs)
        outputs = [tensor for tensor in _tensors(result) if tensor.is_meta]
        known = {id(tensor.untyped_storage()) for tensor in _tensors((args, kwargs))}
        created = [self.hold(tensor) for tensor in outputs if id(tensor.untyped_storage()) not in known]
        is_kernel = outputs and (any(created) or operator._schema.is_mutable) and "empty" not in name
        seconds = _seconds(name, inputs, outputs) if is_kernel else 0.0
        for cost in self._costs:
            cost.peak_gb = max(cost.peak_gb, self.live / 1e9)
            cost.kernels += bool(is_kernel)
            cost.seconds += seconds
        return result


def _tensors(tree):
    if isinstance(tree, (list, tuple, dict)):
        return [one for item in (tree.values() if isinstance(tree, dict) else tree) for one in _tensors(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _run(operator, args, kwargs):
    """Most meta kernels are slow, and every layer repeats the same calls. So the results' shapes are cached."""
    inputs = _tensors((args, kwargs))
    is_in_place = torch.Tag.inplace in operator.tags and torch.Tag.pointwise in operator.tags
    if is_in_place and args[0].is_meta:
        return args[0]
    if not inputs or not all(one.is_meta for one in inputs) or operator._schema.is_mutable or operator.is_view:
        return operator(*args, **kwargs)
    key = (operator, _signature(args), _signature(list(kwargs.items())))
    if key in _LAYOUTS:
        shape, stride, dtype = _LAYOUTS[key]
        return torch.empty_strided(shape, stride, dtype=dtype, device=META)
    result = operator(*args, **kwargs)
    if isinstance(result, torch.Tensor) and all(
        result.untyped_storage() is not t.untyped_storage() for t in inputs
    ):
        _LAYOUTS[key] = _signature(result)
    return result


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def _has_values(dtype):
    return dtype in (torch.long, torch.int32, torch.bool)


def _on_host(shape, dtype):
    """A large tensor gets no memory of its own."""
    ones = torch.ones((), dtype=dtype).expand(shape)
    return ones.contiguous() if ones.numel() < 2**20 else ones


def _seconds(name, inputs, outputs):
    def size(tensors):
        return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

    moved, operations = size(inputs + outputs), 0
    if name in ("embedding", "index_select", "gather", "index"):
        moved = 2 * size(outputs)
    elif name in ("index_copy_", "scatter_add_", "index_put_"):
        moved = 2 * size(inputs[-1:])
    elif name == "gemm_4bit":  # bitsandbytes' product
        operations = 2 * outputs[0].numel() * inputs[0].shape[-1] / HALF_RATE
    elif name in _PRODUCTS:
        right = inputs[2 if "add" in name else 1]
        operations = 2 * outputs[0].numel() * right.shape[-2]
        operations /= FULL_RATE if right.dtype == torch.float32 else HALF_RATE
    return max(moved / BANDWIDTH, operations) + LAUNCH


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """On the meta device, sdpa would build the score matrix. CUDA's fused kernels do not."""
    return aten._scaled_dot_product_flash_attention(query, key, value, scale=options.get("scale"))[0]


@contextmanager
def tracing():
    """Inside, meta tensors answer True to `is_cuda`, so the code takes the branches that it takes on a GPU."""
    make_tensor = torch.tensor
    with META:  # torch lists its constructors at the first use, and must not list the replacement below
        make_tensor(0)

    def tensor(data, *, device=None, **options):
        made = make_tensor(data, **options)
        return made if device is None else made.to(device)

    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("scaled_dot_product_attention", _fused_attention, "AutogradMeta")
        stack.enter_context(patch("torch.tensor", tensor))
        stack.enter_context(patch.object(torch.Tensor, "is_cuda", property(lambda one: one.is_meta)))
        stack.enter_context(patch("torch.backends.cuda.is_flash_attention_available", lambda: True))
        stack.enter_context(patch("torch.optim.adam._device_dtype_check_for_fused", lambda *_, **__: None))
        # torch cannot create this mask's tensor subclass inside a dispatch mode. A fused kernel needs no mask.
        stack.enter_context(patch("vlm_grpo.models.masks.causal_lower_right", lambda *_: None))
        stack.enter_context(patch("torch.accelerator.synchronize", lambda *_: None))
        stack.enter_context(patch.object(PinnedTensors, "store", lambda _, __, value: value.cpu()))
        yield stack.enter_context(Meter())
