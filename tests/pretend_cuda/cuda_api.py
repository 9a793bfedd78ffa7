"""Mocks torch.cuda and torch.accelerator as one H100 that finishes all work immediately.

`torch.cuda.is_available` stays False, so that libraries do not load their own CUDA extensions.
"""

from contextlib import nullcontext
from functools import partial, partialmethod
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.pretend_cuda.graphs import Graph
from tests.pretend_cuda.placement import CUDA

_PROPERTIES = SimpleNamespace(
    name="Pretend H100",
    major=9,
    minor=0,
    total_memory=85_000_000_000,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}


def _returning(value):
    return lambda *args, **kwargs: value


class Event:
    __init__ = record = wait = synchronize = _returning(None)
    query = _returning(True)


class Stream:
    wait_stream = wait_event = _returning(None)
    record_event = _returning(Event())

    def __init__(self, monitor, device=None, priority=0):
        self._monitor = monitor

    def synchronize(self):
        self._monitor.sync("synchronize")

    def is_capturing(self):
        return self._monitor.capturing is not None


def replace_cuda_api(monitor):
    stream = Stream(monitor)

    def set_sync_debug_mode(mode):
        monitor.sync_debug_mode = _SYNC_DEBUG_MODES.get(mode, mode)

    def current_accelerator(check_available=False):
        """torch's own code calls this without `check_available`.

        If it got a device, it would call the CUDA driver.
        """
        return torch.device("cuda") if check_available else None

    memory = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    in_both = {
        **dict.fromkeys(memory, _returning(0)),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats"), _returning(None)),
        "device_count": _returning(1),
        "current_stream": _returning(stream),
        "synchronize": lambda device=None: stream.synchronize(),
    }
    vars(torch.accelerator).update(
        in_both,
        current_accelerator=current_accelerator,
        current_device_index=_returning(CUDA.index),
        set_device_index=_returning(None),
    )
    vars(torch.cuda).update(
        in_both,
        current_device=_returning(CUDA.index),
        set_device=_returning(None),
        is_bf16_supported=_returning(True),
        get_device_name=_returning(_PROPERTIES.name),
        get_device_properties=_returning(_PROPERTIES),
        get_device_capability=_returning((_PROPERTIES.major, _PROPERTIES.minor)),
        mem_get_info=_returning((_PROPERTIES.total_memory, _PROPERTIES.total_memory)),
        Event=Event,
        Stream=_bound(Stream, monitor),
        stream=_returning(nullcontext()),
        CUDAGraph=_bound(Graph, monitor),
        is_current_stream_capturing=stream.is_capturing,
        get_sync_debug_mode=lambda: monitor.sync_debug_mode,
        set_sync_debug_mode=set_sync_debug_mode,
    )
    dist.init_process_group = partial(_init_with_gloo, dist.init_process_group)


def _bound(kind, monitor):
    """A subclass whose instances get the monitor. Annotations and `isinstance` need a class, not a partial."""
    return type(kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, monitor)})


def _init_with_gloo(init_process_group, backend=None, *args, device_id=None, **kwargs):
    """Uses gloo in place of NCCL."""
    init_process_group("gloo", *args, **kwargs)
