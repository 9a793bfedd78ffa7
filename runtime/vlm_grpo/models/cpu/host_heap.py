"""Tunes glibc's malloc while a large model trains on the CPU. Without glibc, this module has no effect.

By default glibc returns large freed blocks to the kernel. Each step would then take page faults on all its
gradients and activations again.
"""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vlm_grpo.models.policy import Policy

MIN_PARAMETERS = 50_000_000

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_LARGE = 16 << 20  # more than a thread's stack
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_ANONYMOUS = re.compile(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?\n(?:.*\n)*?Rss: +(\d+) kB", re.MULTILINE)


@contextmanager
def keeping_freed_memory(policy: Policy, is_sharded: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step.

    This has no effect on a sharded run, whose purpose is to save memory, or if the user has tuned malloc.
    """
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    is_large = policy.device.type == "cpu" and policy.model.num_parameters() >= MIN_PARAMETERS
    if not is_large or is_sharded or is_tuned or platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # release the memory that was freed during loading
    # The first step creates the optimizer state. Allocate it with mmap, so that it does not lie between the blocks
    # that later steps free.
    libc.mallopt(_M_MMAP_THRESHOLD, 256 << 10)
    pages = _HugePages(libc)

    def after_step() -> None:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        pages.request()

    # Gradients get preallocated buffers. Otherwise they would lie between the activations, and fragment the freed
    # memory into blocks that the vision encoder cannot use.
    hooks = [
        weight.register_post_accumulate_grad_hook(partial(_move_gradient, torch.empty_like(weight)))
        for name, weight in (policy.trainable() if policy.trains_vision else {}).items()
        if policy.family.part_of(name) == "language" and weight.dtype == torch.float32
    ]
    try:
        yield after_step
    finally:
        for hook in hooks:
            hook.remove()
        # Restore the values at which glibc's dynamic thresholds would settle.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


def _move_gradient(buffer: Tensor, weight: Tensor) -> None:
    if weight.grad is not None and weight.grad is not buffer:
        weight.grad = buffer.copy_(weight.grad)


class _HugePages:
    """Decoding reads every weight for each token. With small pages, TLB misses slow that down."""

    def __init__(self, libc: ctypes.CDLL) -> None:
        self._advise = libc.madvise
        self._advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        self._is_allowed = _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text()
        self._requested: set[tuple[int, int]] = set()

    def request(self) -> None:
        """Requests huge pages. A kernel older than 6.1, or one that is short of memory, ignores the request."""
        if not self._is_allowed:
            return
        for first, last, resident_kb in _ANONYMOUS.findall(Path("/proc/self/smaps").read_text(errors="replace")):
            start, size = int(first, 16), int(last, 16) - int(first, 16)
            # Skip regions that are not mostly resident, because huge pages would allocate the rest too.
            if (start, size) not in self._requested and int(resident_kb) << 10 >= max(_LARGE, 0.9 * size):
                self._requested.add((start, size))
                self._advise(start, size, _MADV_HUGEPAGE)
                self._advise(start, size, _MADV_COLLAPSE)
