"""Devices as Python code sees them: `.device`, `.to`, `device=` and similar.

A TorchFunctionMode sees each call of torch's Python API before torch does, including property reads. So the mode
can report "cuda:0" for a CPU tensor, and remove "cuda" from a call that would start the driver. The mode is off
while it handles a call, so torch's own code sees only the CPU.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.pretend_cuda.placement import CUDA, Place, common_place, is_on_device, pin, place_of, put, tensors_in
from tests.pretend_cuda.record import MIXED_DEVICES

# These build a tensor from values on the host.
_FROM_VALUES = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# These take a `device` and make no tensor. The second parses the arguments of `Tensor.to` and `Module.to`.
_DEVICE_PARSERS = {torch.device, torch._C._nn._parse_to}


class DeviceFunctions(TorchFunctionMode):
    def __init__(self, monitor):
        super().__init__()
        self._monitor = monitor
        # Reading a property arrives as a call of its `__get__`.
        self._handlers = {
            Tensor.device.__get__: lambda tensor: CUDA if is_on_device(tensor) else tensor.device,
            Tensor.is_cuda.__get__: is_on_device,
            Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and not is_on_device(tensor),
            Tensor.to: self._to,
            Tensor.cpu: lambda tensor, **options: self._to(tensor, "cpu", **options),
            Tensor.cuda: lambda tensor, *_, **__: self._to(tensor, CUDA),
            Tensor.type_as: self._to,
            Tensor.pin_memory: Tensor.clone,
            Tensor.is_pinned: lambda tensor: not is_on_device(tensor),
            Tensor.record_stream: lambda tensor, stream: None,
            torch.nn.functional.one_hot: _one_hot,
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if handler := self._handlers.get(function):
            return handler(*args, **kwargs)
        if function in _DEVICE_PARSERS:
            return function(*args, **kwargs)
        # These read a tensor's memory without an operator.
        if function is Tensor.tolist and is_on_device(args[0]):
            self._monitor.sync("tolist")
        if function in (Tensor.numpy, Tensor.__array__) and is_on_device(args[0]):
            self._monitor.violation(MIXED_DEVICES, "numpy of a device tensor")
        is_pinned = kwargs.get("pin_memory")
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        if is_pinned:
            self._monitor.count("pinned_allocations")
            return pin(self.__torch_function__(function, types, args, kwargs))
        if kwargs.get("device") is not None or function in _FROM_VALUES:
            return self._create(function, args, kwargs)
        result = function(*args, **kwargs)
        for one in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(one, Tensor) and place_of(one) is Place.UNDECIDED:
                inputs = tensors_in(*args, *kwargs.values())
                put(one, common_place(inputs) if inputs else Place.HOST)
        return result

    def _create(self, function, args, kwargs):
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if kwargs.get("device") is None:
            place = Place.HOST if source is None else place_of(source)
        elif (place := _place_named(kwargs["device"])) is None:
            return function(*args, **kwargs)
        else:
            kwargs = kwargs | {"device": "cpu"}
        if place is Place.DEVICE and kwargs.get("generator") is not None:
            self._monitor.violation(MIXED_DEVICES, f"{function.__name__} with a generator of the host")
        result = function(*args, **kwargs)
        if function not in _FROM_VALUES:
            return put(result, place) if isinstance(result, Tensor) else result
        if source is None or function is Tensor.new_tensor:
            put(result, Place.HOST)
        return self._move(result, place)

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            place, dtype, layout = None if args[0].is_meta else place_of(args[0]), args[0].dtype, None
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            place = None if device is None else _place_named(device)
        if place is None:
            return tensor.to(*args, copy=copy, **kwargs)
        converted = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return self._move(converted, place)

    def _move(self, tensor, place):
        if place in (place_of(tensor), Place.UNDECIDED):
            return tensor
        if place_of(tensor) is Place.UNDECIDED:
            return put(tensor, place)
        self._monitor.sync(f"copy to the {place.value}")
        return _Transfer.apply(tensor, place)


class _Transfer(torch.autograd.Function):
    """A copy between host and device. The gradient goes back to where the source tensor is."""

    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        return put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, gradient):
        return put(gradient.clone(), ctx.origin), None


def _place_named(device):
    """None for a device that is real, such as meta."""
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    return {"cuda": Place.DEVICE, "cpu": Place.HOST}.get(kind)


def _one_hot(tensor, num_classes=-1):
    """On the CPU, `one_hot` reads the values to check their range, which would count as a sync.

    On CUDA it does not read them.
    """
    if num_classes < 0 or not is_on_device(tensor):
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)
