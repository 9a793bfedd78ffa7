"""Lets vLLM 0.35.0's CUDA wheel run on the CPU. For tests only, since it replaces private parts.

The scheduler, caches, models, weight loaders, transfer engines and HTTP server stay vLLM's own.
"""

import os
from functools import cache


@cache
def register():
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        from vllm_on_cpu import gpu_stand_ins, kernels, layers, platform

        platform.install()
        kernels.install()
        layers.install()
        gpu_stand_ins.install()
