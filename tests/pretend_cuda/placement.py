"""Which tensors count as being on the device.

Every tensor is really on the CPU. A tensor's place is an attribute of its storage, so views, `detach` and
`weight.data = ...` keep the place, as they would keep a real device. torch keeps a storage's Python object and its
attributes for as long as the storage is alive.
"""

from contextlib import contextmanager
from enum import Enum

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

CUDA = torch.device("cuda", 0)


class Place(Enum):
    HOST = "host"
    DEVICE = "device"
    # torch's own code created the tensor on the device of an input, and saw that device as the CPU. Such a tensor
    # may be combined with both host and device tensors.
    UNDECIDED = "undecided"


def is_wrapper(tensor):
    return type(tensor) is not torch.Tensor and is_traceable_wrapper_subclass(tensor)


def storage_of(tensor):
    """Unwraps tensors without their own memory: a DTensor, a collective's pending result, or a vmap tensor."""
    with torch._C.DisableTorchFunction():
        while is_wrapper(tensor):
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        while torch._C._functorch.is_batchedtensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def place_of(tensor):
    return getattr(storage_of(tensor), "pretend_place", Place.HOST)


def is_on_device(tensor):
    return place_of(tensor) is Place.DEVICE


def put(tensor, place):
    storage_of(tensor).pretend_place = place
    return tensor


def pin(tensor):
    storage_of(tensor).pretend_pinned = True
    return tensor


def is_pinned(tensor):
    """Whether the tensor was created with `pin_memory=True`."""
    return getattr(storage_of(tensor), "pretend_pinned", False)


def common_place(tensors):
    """The place of a result that is computed from these tensors."""
    places = set(map(place_of, tensors))
    return next((place for place in (Place.DEVICE, Place.HOST) if place in places), Place.UNDECIDED)


def tensors_in(*values):
    """Also searches lists and tuples. This runs for every operator, and pytree would be too slow."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found


@contextmanager
def unobserved():
    """Plain CPU torch. The two private guards turn off function modes and dispatch modes on this thread."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
