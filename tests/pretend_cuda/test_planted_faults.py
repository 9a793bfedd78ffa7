"""Injects faults that are harmless on the CPU into a real run. The pretend device must detect each fault."""

import os

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from vlm_grpo.models import varlen_kernels
from vlm_grpo.models.distribution import TokenDistribution

from tests.pretend_cuda import on_pretend_cuda
from tests.pretend_cuda.__main__ import run as run_from_shell
from tests.pretend_cuda.checks import assert_shared_prompts, assert_trained_in_bf16
from tests.pretend_cuda.running import in_child_process
from tests.support import faults
from tests.support.running import flags, metrics_of


@pytest.fixture
def run(run):
    return run | {"max_steps": 1, "max_completion_length": 4, "beta": 0}


def test_a_host_tensor_in_the_forward_pass(run):
    with pytest.raises(AssertionError, match=r"mixed devices: add at \S+\.py:\d+, in modeling_qwen2_5_vl\.py:\d+"):
        on_pretend_cuda("train", **run, before=lambda: faults.host_tensor_in_forward(0, 0))


def test_a_value_read_during_a_capture(run):
    def read_value(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and torch.cuda.is_current_stream_capturing():
            output.sum().item()

    with pytest.raises(AssertionError, match="host sync in a graph capture: _local_scalar_dense"):
        on_pretend_cuda("train", **run, before=lambda: register_module_forward_hook(read_value))


@pytest.mark.slow
def test_a_list_of_indices_in_every_decoding_step(run, monkeypatch):
    """On a GPU, the trainer would detect this sync in the warm-up, and decode without a graph."""
    logprobs = TokenDistribution.logprobs

    def indexed_by_list(self, logits, *arguments):
        return logprobs(self, logits[:, list(range(logits.shape[1]))], *arguments)

    monkeypatch.setattr(TokenDistribution, "logprobs", indexed_by_list)
    with pytest.raises(AssertionError, match="host sync in a graph's warm-up: index with indices on the host"):
        on_pretend_cuda("train", **run)


@pytest.mark.slow
def test_a_host_tensor_in_the_backward_pass(run):
    def scale_gradient(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.ones(1, dtype=gradient.dtype))

    with pytest.raises(AssertionError, match="mixed devices: mul"):
        on_pretend_cuda("train", **run, before=lambda: register_module_forward_hook(scale_gradient))


@pytest.mark.slow
def test_a_variable_length_kernel_that_cannot_run(run, monkeypatch):
    """The run falls back to sdpa and succeeds, so the assertions in checks.py must detect the fault."""

    def refuse(*arguments):
        raise TypeError("unexpected keyword argument")

    monkeypatch.setattr(varlen_kernels, "torch_kernel", refuse)
    result = on_pretend_cuda("train", **run)
    assert result.status == 0 and result.device.counts["replays"] > 0
    with pytest.raises(AssertionError):
        assert_shared_prompts(result.device)
    with pytest.raises(AssertionError, match="kernel-fallback"):
        assert_trained_in_bf16(result, run["output_dir"])


@pytest.mark.slow
def test_a_host_tensor_on_the_second_rank(ranks, run):
    with pytest.raises(AssertionError, match="mixed devices: add"):
        ranks.command("train", **run, pretend_cuda=True, fault=["host_tensor_in_forward", 1])


@pytest.mark.slow
def test_the_shell_command_names_the_violation_and_exits_with_1(run, capfd):
    def work():
        faults.host_tensor_in_forward(0, 0)
        return run_from_shell(["train", *flags(**run | {"use_cpu": None})])

    assert in_child_process(work) == 1
    assert "mixed devices: add" in capfd.readouterr().err and metrics_of(run)


def test_a_crash_fails_the_test(run):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        on_pretend_cuda("train", **run, before=lambda: 1 / 0)
    with pytest.raises(EOFError):
        on_pretend_cuda("train", **run, before=lambda: os._exit(0))
