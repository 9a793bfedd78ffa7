"""Selects the model runner that vLLM keeps for CPUs without Triton, with defaults that start quickly."""

import os
from unittest.mock import patch

import torch
from vllm.config import CompilationMode
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.utils import system_utils

_KV_CACHE_BYTES = 400 << 20  # 8192 tokens of SmolVLM-256M in fp32


def install():
    configure = CpuPlatform.check_and_update_config

    def configure_without_triton(_platform, config):
        config.compilation_config.mode = CompilationMode.NONE
        with patch("vllm.triton_utils.HAS_TRITON", True):
            configure(config)
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        config.cache_config.kv_cache_memory_bytes = config.cache_config.kv_cache_memory_bytes or _KV_CACHE_BYTES

    CpuPlatform.check_and_update_config = classmethod(configure_without_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _platform: True)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    torch.compiler.set_stance("force_eager")  # compiling the sampler's helpers takes half a minute
    # A spawned vLLM process would spend most of its start on importing everything again.
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
    # The subprocess only keeps CUDA from starting too early.
    registry._run_in_subprocess = lambda inspect: inspect()
