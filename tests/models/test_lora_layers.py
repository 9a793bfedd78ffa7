"""The LoRA layers' own forward passes, against peft's."""

import pytest
import torch
from peft.tuners import lora
from torch.utils._python_dispatch import TorchDispatchMode
from vlm_grpo.models.cpu import thin_products
from vlm_grpo.models.group import completions_of
from vlm_grpo.models.lora_layers import LoraLinear

from tests.support.running import Parts, assert_same_gradients, exhaustive
from tests.support.tiny_models import BUILDERS, TEXT_ONLY

LORA = {"use_peft": True, "lora_r": 4, "lora_alpha": 12}


class Kernels(TorchDispatchMode):
    """Records the name and the dtype of each operator that is not a view."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and "view" not in operator.__name__ and isinstance(result, torch.Tensor):
            self.calls.append((operator.overloadpacket.__name__, result.dtype))
        return result


def with_pefts_layers(parts):
    layers = [layer for layer in parts.policy.model.modules() if isinstance(layer, LoraLinear)]
    assert layers
    for layer in layers:
        layer.__class__ = lora.Linear
    return parts


def first_layer(parts):
    return parts.policy.model.model.language_model.layers[0]


def test_a_bf16_layer_multiplies_in_bf16_and_gives_fp32_gradients(tiny, mixed):
    layer = first_layer(Parts(tiny("qwen2_5_vl"), mixed, bf16=True, **LORA).disturb()).self_attn.q_proj
    inputs = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    leaves = [inputs, *(weight for weight in layer.parameters() if weight.requires_grad)]
    with Kernels() as kernels:
        ours = layer(inputs)
        gradients = torch.autograd.grad(ours.square().sum(), leaves)
    assert {dtype for name, dtype in kernels.calls if "mm" in name} == {torch.bfloat16}
    assert [one.dtype for one in gradients] == [torch.bfloat16, torch.float32, torch.float32]
    pefts = lora.Linear.forward(layer, inputs)
    expected = torch.autograd.grad(pefts.square().sum(), leaves)
    assert_same_gradients(
        dict(enumerate([ours.detach(), *gradients])), dict(enumerate([pefts.detach(), *expected])), 1e-2
    )


@pytest.mark.parametrize(
    "family",
    ["qwen2_5_vl", "qwen3_5", *exhaustive(*sorted(BUILDERS.keys() - {"qwen2_5_vl", "qwen3_5", *TEXT_ONLY}))],
)
@pytest.mark.slow
def test_the_samples_are_those_of_pefts_layers(tiny, mixed, family, recwarn):
    parts = Parts(tiny(family), mixed, beta=0, **LORA).disturb()
    frozen = {name: weight.clone() for name, weight in parts.policy.model.state_dict().items()}
    ours = parts.sample()
    torch.testing.assert_close(parts.policy.model.state_dict(), frozen, rtol=0, atol=0)
    for one, expected in zip(completions_of(ours), completions_of(with_pefts_layers(parts).sample()), strict=True):
        assert one.token_ids == expected.token_ids
        assert one.sampler_logprobs == pytest.approx(expected.sampler_logprobs, abs=2e-5)
    assert family != "qwen2_5_vl" or not any("kernel-fallback" in str(one.message) for one in recwarn)


@pytest.mark.parametrize("thin", [False, True])
@torch.no_grad()
def test_layers_of_a_group_may_get_different_inputs_in_any_order(tiny, mixed, thin, monkeypatch):
    monkeypatch.setattr(thin_products, "MIN_WEIGHT", 1 if thin else 1 << 30)
    parts = Parts(tiny("qwen2_5_vl"), mixed, **LORA).disturb()
    attention, (a, b), prefill = first_layer(parts).self_attn, torch.randn(2, 3, 1, 64), torch.randn(1, 7, 64)
    attention.k_proj.base_layer.bias = None
    attention.v_proj.base_layer.bias += 1
    calls = [("v", a), ("q", a), ("q", a), ("k", b), ("q", prefill), ("k", a), ("v", b), ("o", b), ("o", b)]
    layers = [(getattr(attention, f"{name}_proj"), inputs) for name, inputs in calls]
    with parts.policy.decoding(print):
        assert ("forward" in vars(attention.q_proj.base_layer)) == thin
        ours = [layer(inputs) for layer, inputs in layers]
    assert not any("forward" in vars(module) for module in parts.policy.model.modules())
    torch.testing.assert_close(ours, [lora.Linear.forward(layer, inputs) for layer, inputs in layers])


@torch.no_grad()
def test_decoding_adds_two_kernels_to_each_group_of_layers(tiny, mixed):
    def count(**values):
        parts, inputs = (
            Parts(tiny("qwen2_5_vl"), mixed, bf16=True, beta=0, **values),
            torch.ones(3, 1, 64).bfloat16(),
        )
        layer = first_layer(parts)
        with parts.policy.decoding(print), Kernels() as kernels:
            for name in "qkvo":
                getattr(layer.self_attn, f"{name}_proj")(inputs)
            layer.mlp(inputs)
        return len(kernels.calls)

    assert count(**LORA) == count() + 2 * 4
