"""CUDA's rules for each aten operator.

A TorchDispatchMode sees the operators that would reach a GPU: after autograd, after composite functions have been
decomposed, and in the backward pass too. `operator._schema` is an operator's declaration, which says which
arguments the operator writes to.
"""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_cuda.kernels import cpu_kernel_for
from tests.pretend_cuda.placement import (
    Place,
    common_place,
    is_pinned,
    is_wrapper,
    place_of,
    put,
    storage_of,
    tensors_in,
)
from tests.pretend_cuda.record import MIXED_DEVICES

aten = torch.ops.aten

_COPIES = {aten.copy_, aten._foreach_copy_}
_INDEXED_WRITES = {aten.index_put, aten.index_put_, aten._index_put_impl_}
_JOINS = {aten.cat, aten.stack}
_METADATA_ONLY = {aten._has_compatible_shallow_copy_type, aten.is_same_size}
# The host needs values from the device: as the result, or to know the result's shape.
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperatorRules(TorchDispatchMode):
    def __init__(self, monitor):
        super().__init__()
        self._monitor = monitor

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in(*args, *kwargs.values())
        if any(map(is_wrapper, inputs)):
            return NotImplemented  # a DTensor takes over, and its operators on local tensors come back here
        with torch._C.DisableTorchFunction():
            if operator.is_view or operator.overloadpacket in _METADATA_ONLY:
                return operator(*args, **kwargs)
            return self._run(operator, args, kwargs, inputs)

    def _run(self, operator, args, kwargs, inputs):
        place, written = common_place(inputs), _written_by(operator, args, kwargs)
        kernel = cpu_kernel_for(operator) if place is Place.DEVICE else operator
        if "c10d" in operator.namespace and inputs:
            self._monitor.count("device_collectives" if place is Place.DEVICE else "host_collectives")
        if place is Place.DEVICE:
            self._monitor.count("kernels")
            self._check(operator, args, kwargs, inputs, written)
        is_captured = place is not Place.HOST and torch.Tag.inplace_view not in operator.tags
        graph = self._monitor.capturing if is_captured else None
        if graph:
            graph.save(written)
        result = kernel(*args, **kwargs)
        # Some views, such as _unsafe_view, are not declared as such.
        old = [storage_of(tensor) for tensor in inputs]
        new = {i: one for i, one in enumerate(tensors_in(result)) if not any(storage_of(one) is s for s in old)}
        for tensor in (*new.values(), *(one for one in written if place_of(one) is Place.UNDECIDED)):
            put(tensor, place)
        if graph:
            graph.add(kernel, args, kwargs, new)
        return result

    def _check(self, operator, args, kwargs, inputs, written):
        """For an operator with at least one input on the device."""
        family, name = operator.overloadpacket, operator.overloadpacket.__name__
        on_host = [tensor for tensor in inputs if place_of(tensor) is Place.HOST]
        if family in _COPIES:
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
            if on_host and non_blocking and all(map(is_pinned, on_host)) and not self._monitor.capturing:
                self._monitor.count("non_blocking_copies")
            elif on_host:
                self._monitor.sync(f"{name} between host and device")
        elif family is aten.index or family in _INDEXED_WRITES:
            self._check_indexing(name, *args[:3])
        else:
            # A kernel takes a scalar from the host by value, but cannot write to it or join it to others.
            if any(one.ndim or family in _JOINS or any(one is w for w in written) for one in on_host):
                self._monitor.violation(MIXED_DEVICES, name)
            if kwargs.get("generator") is not None:
                self._monitor.violation(MIXED_DEVICES, f"{name} with a generator of the host")
            if _READS_VALUES.intersection(operator.tags) and kwargs.get("output_size") is None:
                self._monitor.sync(name)

    def _check_indexing(self, name, tensor, indices, values=None):
        indices = [index for index in indices if index is not None]
        has_mask = any(index.dtype == torch.bool for index in indices)
        values_on_host = values is not None and place_of(values) is Place.HOST
        is_masked_fill = values_on_host and has_mask and len(indices) == 1  # as torch runs `tensor[mask] = 0`
        if place_of(tensor) is Place.HOST:
            self._monitor.violation(MIXED_DEVICES, f"{name} of a host tensor")
        elif values_on_host and values.ndim:
            self._monitor.violation(MIXED_DEVICES, f"{name} with values on the host")
        elif any(place_of(index) is Place.HOST for index in indices):
            self._monitor.sync(f"{name} with indices on the host")
        elif (has_mask or values_on_host) and not is_masked_fill:
            self._monitor.sync(f"{name} with a mask" if has_mask else f"{name} with a value from the host")


def _written_by(operator, args, kwargs):
    return tensors_in(
        *(args[i] if i < len(args) else kwargs.get(name) for i, name in _written_arguments(operator))
    )


@cache
def _written_arguments(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(i, one.name) for i, one in arguments if one.alias_info and one.alias_info.is_write]
