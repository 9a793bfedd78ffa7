"""The CPU equivalent of a CUDA graph: records the kernels and tensors of one step, to replay them.

A replay skips the modules' Python code, all views and all allocations.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
# These pass a tensor's values to Python without going through the dispatcher.
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)


class Tape:
    """Runs the step once and records it.

    If `obstacle` is set afterwards, the step may depend on tensor values, and must not be replayed.
    """

    def __init__(self, step: Callable[[], None]) -> None:
        # In inference mode, composite operators are not decomposed, so their copies and reads would stay hidden.
        self.obstacle: str | None = "it runs in inference mode" if torch.is_inference_mode_enabled() else None
        self._calls: list[Callable[[], Any]] = []
        # Keyed by the address and size of a result. Two results with the same key were never alive at the same
        # time, so they can share a buffer.
        self._buffers: dict[tuple[int, int], torch.UntypedStorage] = {}
        self._replay_tensors: dict[tuple[Any, ...], Tensor] = {}
        token = _recording.set(self)
        try:
            with _Reads(self), _Kernels(self):
                step()
        finally:
            _recording.reset(token)

    def replay(self) -> None:
        assert not self.obstacle
        for call in self._calls:
            call()

    def add(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        keywords = {name: self._for_replay(value) for name, value in keywords.items()}
        self._calls.append(partial(function, *map(self._for_replay, arguments), **keywords))

    def add_operator(self, operator: Any, arguments: Any, keywords: dict[str, Any], result: Any) -> None:
        kind = _kind_of(operator)
        if kind == "view":
            return
        if operator is _aten.lift_fresh.default and not result.ndim:  # the 0 of `tensor[...] = 0`
            self._reserve([result])
            self.add(Tensor.fill_, result, result.item())
        elif kind == "needs values" or (operator is _aten.index.Tensor and any(map(_is_mask, arguments[1]))):
            self.obstacle = self.obstacle or f"it calls {operator}"
        elif kind == "in place":
            self.add(operator.op, *arguments, **keywords)
        elif not _is_alias(result, arguments):
            self._reserve(results := _as_list(result))
            if kind == "allocation":
                return
            if out_variant := _out_variant_of(operator):
                self.add(
                    out_variant[0].op, *arguments, **keywords, **dict(zip(out_variant[1], results, strict=True))
                )
            else:
                self.add(_compute_and_copy, operator, results, *arguments, **keywords)

    def _reserve(self, results: list[Tensor]) -> None:
        for region in (_region(result.untyped_storage()) for result in results):
            if region not in self._buffers:
                self._buffers[region] = torch.UntypedStorage(region[1])

    def _for_replay(self, value: Any) -> Any:
        """The value to use in a replay.

        Results move to the tape's buffers. Weights and caches keep their own memory.
        """
        if isinstance(value, (list, tuple)):
            return [self._for_replay(one) for one in value]
        if not isinstance(value, Tensor):
            return value
        storage, layout = value.untyped_storage(), (value.storage_offset(), value.shape, value.stride())
        region = _region(storage)
        if (key := (region, value.dtype, *layout)) not in self._replay_tensors:
            self._replay_tensors[key] = torch.empty(0, dtype=value.dtype).set_(
                self._buffers.get(region, storage), *layout
            )
        return self._replay_tensors[key]


def call_on_tape(function: Callable[..., None], *tensors: Tensor) -> None:
    """Calls and records a kernel that is not a torch operator. The kernel writes into one of the tensors."""
    function(*tensors)
    if (tape := _recording.get()) is not None:
        with _disable_current_modes():
            tape.add(function, *tensors)


class _Kernels(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._tape.add_operator(func, args, kwargs or {}, result)
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS:
            self._tape.obstacle = self._tape.obstacle or f"it calls {func.__name__}"
        return func(*args, **(kwargs or {}))


def _region(storage: torch.UntypedStorage) -> tuple[int, int]:
    return storage.data_ptr(), storage.nbytes()


def _as_list(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _is_alias(result: Any, arguments: Any) -> bool:
    """Some views, such as _unsafe_view, are not declared as such."""
    first = next(iter(arguments), None)
    return isinstance(first, Tensor) and _region(first.untyped_storage()) in [
        _region(one.untyped_storage()) for one in _as_list(result)
    ]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@cache
def _kind_of(operator: Any) -> Literal["needs values", "view", "in place", "allocation", "function"]:
    """An operator "needs values" if values pass between Python and a tensor, or if values determine a shape."""
    by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    non_tensors = any("Tensor" not in str(result.type) for result in operator._schema.returns)
    if (by_value and operator is not _aten.index.Tensor) or non_tensors or operator is _aten.lift_fresh.default:
        return "needs values"
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return "view"
    if operator._schema.is_mutable:
        return "in place"
    return "allocation" if operator.overloadpacket in _ALLOCATIONS else "function"


@cache
def _out_variant_of(operator: Any) -> tuple[Any, list[str]] | None:
    """The operator's out= form, and the names of its outputs."""

    def inputs(one: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in one._schema.arguments if not argument.is_out]

    packet = operator.overloadpacket
    for other in (getattr(packet, name) for name in packet.overloads()):
        outputs = [argument for argument in other._schema.arguments if argument.is_out]
        if outputs and all(str(one.type) == "Tensor" for one in outputs) and inputs(other) == inputs(operator):
            return other, [one.name for one in outputs]
    return None


def _compute_and_copy(operator: Any, targets: list[Tensor], /, *arguments: Any, **keywords: Any) -> None:
    for target, result in zip(targets, _as_list(operator(*arguments, **keywords)), strict=True):
        target.copy_(result)
