"""A mock of torch.cuda.CUDAGraph.

As on a GPU, a capture leaves every tensor unchanged, and a replay runs the captured kernels on the captured
memory. A replay does not repeat Python code, or anything that the host computed during the capture.
"""

import torch
from torch.utils._pytree import tree_map_only

from tests.pretend_cuda.placement import Place, place_of, tensors_in, unobserved


class Graph:
    def __init__(self, monitor):
        self._monitor = monitor
        self._kernels = []
        self._overwritten = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._monitor.capturing = self
        self._monitor.count("captures")

    def capture_end(self):
        self._monitor.capturing = None
        with unobserved(), torch.no_grad():
            while self._overwritten:
                tensor, values = self._overwritten.pop()
                tensor.copy_(values)

    def pool(self):
        return (0, 1)

    def replay(self):
        self._monitor.count("replays")
        with unobserved(), torch.no_grad():
            for kernel, args, kwargs, targets in self._kernels:
                results = tensors_in(kernel(*args, **kwargs))
                for index, target in targets.items():
                    target.copy_(results[index])

    def save(self, tensors):
        """Saves tensors before a kernel writes to them, so that `capture_end` can restore them.

        This mock runs the kernels during a capture, to learn the shapes of their results.
        """
        self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in tensors]

    def add(self, kernel, args, kwargs, new_results):
        """`new_results` are the results with their own memory, keyed by their index among the kernel's results."""
        args, kwargs = tree_map_only(torch.Tensor, _as_captured, (args, kwargs))
        self._kernels.append((kernel, args, kwargs, {i: tensor.detach() for i, tensor in new_results.items()}))


def _as_captured(tensor):
    """A kernel keeps the address and shape of a device tensor, and the value of a scalar from the host."""
    return tensor.clone() if place_of(tensor) is Place.HOST else tensor.detach()
