"""Host copies of device tensors, in pinned memory that is allocated once."""

import warnings

import torch
from torch import Tensor

from vlm_grpo.core.findings import describe

_BLOCK_BYTES = 4 << 30
_ALIGNMENT = 512


class PinnedTensors:
    """A device copies from and to pinned memory at the full speed of its link, while the host continues.

    torch rounds each pinned allocation up to a power of two, which would nearly double the memory of a 7B model's
    moments. So the tensors are cut from a few large blocks, each a power of two in size.
    """

    def __init__(self, expected_bytes: int) -> None:
        self._expected_bytes = expected_bytes  # of the tensors that have no memory yet
        self._tensors: dict[str, Tensor] = {}
        self._unused: list[Tensor] = []  # the rest of each block
        self._can_pin = True

    def store(self, name: str, value: Tensor) -> Tensor:
        """Starts a copy of `value` into the tensor of that name. Synchronize before the host reads the result."""
        if name not in self._tensors:
            self._tensors[name] = self._take(value.nbytes).view(value.dtype).view(value.shape)
        return self._tensors[name].copy_(value, non_blocking=True)

    def _take(self, size: int) -> Tensor:
        if all(len(rest) < size for rest in self._unused):
            expected = min(max(self._expected_bytes, _ALIGNMENT), _BLOCK_BYTES)
            rounded_down, rounded_up = 1 << expected.bit_length() - 1, 1 << (size - 1).bit_length()
            self._unused.append(self._allocate(max(rounded_down, rounded_up)))
        index = next(index for index, rest in enumerate(self._unused) if len(rest) >= size)
        rest = self._unused[index]
        self._unused[index] = rest[size + -size % _ALIGNMENT :]
        self._expected_bytes -= size
        return rest[:size]

    def _allocate(self, size: int) -> Tensor:
        if self._can_pin:
            try:
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError as error:  # some systems, such as WSL, limit pinned memory
                self._can_pin = False
                warnings.warn(
                    f"offload_optimizer cannot pin more host memory ({describe(error, 200)}). "
                    "It uses ordinary memory for the rest, so updates are slower.",
                    stacklevel=1,
                )
        return torch.empty(size, dtype=torch.uint8, device="cpu")
