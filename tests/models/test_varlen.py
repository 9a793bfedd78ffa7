"""Variable-length attention.

On the CPU, a plain kernel replaces the fused GPU kernels and uses the same indices.
"""

import copy
import importlib.util
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from vlm_grpo.models import device
from vlm_grpo.models.varlen import attend_shared_prompts, has_windowed_attention, shared_prompt_spans
from vlm_grpo.models.varlen_kernels import (
    choose_kernel,
    flash_attn_kernel,
    obstacle_to,
    plain_kernel,
    torch_kernel,
)

from tests.support.episodes import GAMES, play
from tests.support.running import Parts, assert_same_gradients

CPU = torch.device("cpu")


@pytest.fixture
def with_kernel(monkeypatch):
    """with_kernel(kernel, ...) is Parts(...) on that kernel."""

    def make(kernel, *arguments, **values):
        chosen = device.choose_placement
        with monkeypatch.context() as patch:
            patch.setattr(device, "choose_placement", lambda *given: replace(chosen(*given), varlen=kernel))
            return Parts(*arguments, **values).disturb()

    return make


def test_the_spans_and_key_indices_of_a_packed_row():
    spans, key_indices = shared_prompt_spans([(3, [2, 1]), (1, []), (2, [1])], CPU)
    assert spans.query_starts.tolist() == [0, 3, 5, 6, 7, 9, 10]
    assert spans.key_starts.tolist() == [0, 3, 8, 12, 13, 15, 18]
    assert key_indices.tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 2, 5, 6, 7, 8, 7, 8, 9]
    assert (spans.longest_query, spans.longest_key, spans.key_starts.dtype) == (3, 5, torch.int32)


@pytest.mark.parametrize(("family", "checkpointing"), [("qwen2_5_vl", True), ("idefics3", False)])
def test_one_call_per_layer_gives_the_same_samples_and_gradients(tiny, mixed, with_kernel, family, checkpointing):
    calls = []

    def kernel(query, key, value, spans, scale):
        assert all(tensor.is_contiguous() for tensor in (query, key, value))
        for starts, longest in ((spans.query_starts, spans.longest_query), (spans.key_starts, spans.longest_key)):
            assert starts.dtype == torch.int32 and (starts.diff().min() > 0) and starts.diff().max() == longest
        calls.append(spans.causal)
        return plain_kernel(query, key, value, spans, scale)

    values = {"per_device_train_batch_size": 24, "gradient_checkpointing": checkpointing}
    ours, plain = (with_kernel(one, tiny(family), mixed, **values) for one in (kernel, None))
    groups, expected = ours.sample(), plain.sample()
    assert [c.token_ids for g in groups for c in g.completions] == [
        c.token_ids for g in expected for c in g.completions
    ]
    (losses, gradients), (expected_losses, expected_gradients) = ours.gradients(groups), plain.gradients(expected)
    assert losses["kl"] == pytest.approx(expected_losses["kl"], rel=1e-3)
    assert_same_gradients(gradients, expected_gradients)
    # Two layers, each in the prefill, the reference pass and the update.
    assert calls.count(True) == 2 * (3 + checkpointing)
    assert (False in calls) == has_windowed_attention(ours.learner.reference.model) == (family == "qwen2_5_vl")


def test_episodes_give_the_same_logprobs(tiny, with_kernel):
    values = {"env": f"{GAMES}:Gallery", "max_turns": 3, "max_completion_length": 6, "beta": 0}
    ours, plain = (with_kernel(one, tiny("qwen2_5_vl"), "generated@2", **values) for one in (plain_kernel, None))
    groups = play(ours)
    for row, expected in zip(*(side.learner.logprobs(side.policy, groups) for side in (ours, plain)), strict=True):
        assert row == pytest.approx(expected, abs=1e-4)


def test_the_tower_keeps_an_explicit_attn_implementation(tiny, mixed, with_kernel):
    parts = with_kernel(plain_kernel, tiny("qwen2_5_vl"), mixed, attn_implementation="eager")
    assert not has_windowed_attention(parts.policy.model) and parts.policy.varlen is plain_kernel


def test_a_kernel_with_wrong_results_is_rejected():
    def unmasked(query, key, value, spans, scale):
        return plain_kernel(query, key, value, replace(spans, causal=False), scale)

    def without_key_gradients(query, key, value, spans, scale):
        return plain_kernel(query, key.detach() + 0 * key, value, spans, scale)

    def unscaled(query, key, value, spans, _):
        return plain_kernel(query, key, value, spans, None)

    assert obstacle_to(plain_kernel, CPU) is None
    for wrong in (unmasked, without_key_gradients, unscaled):
        assert obstacle_to(wrong, CPU) == "its results are wrong"


def test_where_no_kernel_works_a_note_says_why():
    notes = []
    assert choose_kernel(CPU, notes.append) is None
    assert [note.code for note in notes] == ["kernel-fallback"]
    assert "flash-attn: " in notes[0].message and "torch: " in notes[0].message


def test_torchs_kernel_accepts_the_call_on_fake_tensors():
    with FakeTensorMode():
        spans, key_indices = shared_prompt_spans([(30, [4, 9])], CPU)
        query, key = (torch.empty(1, heads, 43, 16, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2))
        output = attend_shared_prompts(torch_kernel, spans, key_indices, query, key, key, 0.25)
        output.sum().backward()
    assert (output.shape, key.grad.shape) == ((1, 43, 4, 16), key.shape)


@pytest.mark.parametrize(("causal", "kv_heads"), [(True, 2), (False, 4)])
def test_torchs_kernel_is_flash_attention_forward_and_backward(causal, kv_heads):
    """`varlen_attn` would choose the backend itself.

    In torch 2.14, it chooses cuDNN for a long window on an H100.
    """
    calls = {}

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
            names = (argument.name for argument in operator._schema.arguments)
            calls[operator.name()] = dict(zip(names, arguments, strict=False)) | (keywords or {})
            return operator(*arguments, **keywords or {})

    spans = replace(shared_prompt_spans([(300, [4, 9])], torch.device("meta"))[0], causal=causal)
    inputs = [
        torch.empty(tokens, heads, 80, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for tokens, heads in ((313, 4), (913, kv_heads), (913, kv_heads))
    ]
    with Recording():
        gradients = torch.autograd.grad(torch_kernel(*inputs, spans, 0.25).sum(), inputs)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]
    attention = {name: call for name, call in calls.items() if "attention" in name or "attn" in name}
    assert list(attention) == ["aten::_flash_attention_forward", "aten::_flash_attention_backward"]
    expected = {"max_q": 300, "max_k": 309, "dropout_p": 0, "is_causal": causal, "scale": 0.25}
    for call in attention.values():
        assert {name: call[name] for name in expected} == expected
        assert call["cum_seq_q"] is spans.query_starts and call["cum_seq_k"] is spans.key_starts


@pytest.mark.gpu
@pytest.mark.parametrize("share_prompt", [True, False])
def test_no_attention_goes_to_cudnn(tiny, mixed, share_prompt):
    parts = Parts(tiny("qwen2_5_vl"), mixed, use_cpu=False, bf16=True, share_prompt=share_prompt)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        parts.gradients(parts.sample())
    attention = {event.key for event in profile.key_averages() if "attention" in event.key}
    assert attention and not [name for name in attention if "cudnn" in name]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [flash_attn_kernel, torch_kernel])
def test_each_fused_kernel_agrees_with_sdpa(tiny, mixed, with_kernel, kernel):
    if kernel is flash_attn_kernel and not importlib.util.find_spec("flash_attn"):
        pytest.skip("flash-attn is not installed")
    assert obstacle_to(kernel, torch.device("cuda", 0)) is None
    values = {"use_cpu": False, "bf16": True, "per_device_train_batch_size": 24}
    ours, plain = (with_kernel(one, tiny("qwen2_5_vl"), mixed, **values) for one in (kernel, None))
    groups = ours.sample()
    sides = [parts.gradients(copy.deepcopy(groups))[1] for parts in (ours, plain)]
    found, expected = (torch.cat([gradient.flatten() for gradient in side.values()]) for side in sides)
    assert (found - expected).norm() / expected.norm() < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("bf16", [False, True])
def test_sdpa_never_builds_the_full_score_matrix(tiny, mixed, with_kernel, bf16):
    parts = with_kernel(None, tiny("qwen2_5_vl"), mixed, use_cpu=False, bf16=bf16)
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
        losses, _ = parts.gradients(parts.sample())
    assert losses["sampler_gap"] < 0.05
