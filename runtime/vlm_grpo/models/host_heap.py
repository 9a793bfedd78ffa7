"""The host's memory while a large model trains on the CPU. Without glibc, none of this applies.

glibc hands large blocks back to the kernel, so each step would fault its gradients and activations in again.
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
    """Yields what to call after each step.

    A sharded run is there to save memory, and is left alone. So is a malloc that the user has tuned.
    """
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    is_large = policy.device.type == "cpu" and policy.model.num_parameters() >= MIN_PARAMETERS
    if not is_large or is_sharded or is_tuned or platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # what loading left
    # The optimizer's state is made in the first step, and must not lie among what the later ones free.
    libc.mallopt(_M_MMAP_THRESHOLD, 256 << 10)
    pages = _HugePages(libc)

    def settle() -> None:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        pages.cover()

    # Left among the activations, gradients cut the freed space into pieces that the encoder cannot use.
    hooks = [
        weight.register_post_accumulate_grad_hook(partial(_move_gradient, torch.empty_like(weight)))
        for name, weight in (policy.trainable() if policy.trains_vision else {}).items()
        if policy.adapter.part_of(name) == "language" and weight.dtype == torch.float32
    ]
    try:
        yield settle
    finally:
        for hook in hooks:
            hook.remove()
        # Where glibc's own sliding thresholds end up.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


def _move_gradient(place: Tensor, weight: Tensor) -> None:
    if weight.grad is not None and weight.grad is not place:
        weight.grad = place.copy_(weight.grad)


class _HugePages:
    """Decoding streams every weight for each token, and with small pages waits for their addresses."""

    def __init__(self, libc: ctypes.CDLL) -> None:
        self._advise = libc.madvise
        self._advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        self._is_allowed = _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text()
        self._covered: set[tuple[int, int]] = set()

    def cover(self) -> None:
        """Only advice: a kernel before 6.1, or one short of memory, declines it."""
        if not self._is_allowed:
            return
        for first, last, resident_kb in _ANONYMOUS.findall(Path("/proc/self/smaps").read_text(errors="replace")):
            start, size = int(first, 16), int(last, 16) - int(first, 16)
            # A huge page would also fill in what is not resident.
            if (start, size) not in self._covered and int(resident_kb) << 10 >= max(_LARGE, 0.9 * size):
                self._covered.add((start, size))
                self._advise(start, size, _MADV_HUGEPAGE)
                self._advise(start, size, _MADV_COLLAPSE)
