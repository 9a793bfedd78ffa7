"""What a run sets up on CUDA before it loads the model. The GPU is mocked, and no tensor is moved to it."""

import pytest
import torch
from vlm_grpo.config.components import DeviceConfig
from vlm_grpo.models import device

from tests.support.running import settings_of

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


@pytest.fixture
def allocator_settings(monkeypatch):
    """allocator_settings(kind, ...) chooses a placement, and returns what torch's allocator was given."""
    given, configure = [], torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda s: given.append(s) or configure(s))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def place(kind, **values):
        monkeypatch.setattr(device, "choose_device", lambda _: torch.device(kind))
        device.choose_placement(DeviceConfig.of(settings_of(**values)), print)
        return given

    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield place
    torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
    configure("expandable_segments:False")


@pytest.mark.parametrize("values", [{}, {"vllm_server_urls": "http://127.0.0.1:8000"}])
def test_cuda_gets_expandable_segments(allocator_settings, values):
    assert allocator_settings("cuda", **values) == ["expandable_segments:True"]


@pytest.mark.parametrize(
    ("kind", "values"), [("cpu", {}), ("cuda", {"rollout": "vllm"}), ("cuda", {"use_vllm": True})]
)
def test_the_cpu_and_colocated_vllm_get_no_expandable_segments(allocator_settings, kind, values):
    assert allocator_settings(kind, **values) == []


@pytest.mark.parametrize("name", ALLOCATOR_VARIABLES)
def test_the_users_allocator_setting_is_kept(allocator_settings, monkeypatch, name):
    monkeypatch.setenv(name, "max_split_size_mb:256")
    assert allocator_settings("cuda") == []


@pytest.mark.parametrize("share_prompt", [True, False])
def test_sdpa_on_cuda_leaves_out_cudnn_and_keeps_its_other_kernels(allocator_settings, share_prompt):
    allocator_settings("cuda", share_prompt=share_prompt)
    backends = torch.backends.cuda
    assert not backends.cudnn_sdp_enabled()
    assert backends.flash_sdp_enabled() and backends.mem_efficient_sdp_enabled() and backends.math_sdp_enabled()
