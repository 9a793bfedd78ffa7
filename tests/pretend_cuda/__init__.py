"""A pretend CUDA device: the CPU computes, and CUDA's rules on placement and graphs are checked.

references/testing-cuda.md says what the device can detect. The modules, lowest level first:

    placement    which tensors count as being on the device
    record       what a run did on the device, and which rules it broke
    graphs       torch.cuda.CUDAGraph
    kernels      CPU versions of the operators that only CUDA has
    operators    the rules for each aten operator
    functions    `.device`, `.to` and `device=`, as Python sees them
    cuda_api     what torch.cuda and torch.accelerator return
    device       all of these, switched on for the rest of a process
    running      a command in a child process
"""

from tests.pretend_cuda.running import DeviceResult, on_pretend_cuda

__all__ = ["DeviceResult", "on_pretend_cuda"]
