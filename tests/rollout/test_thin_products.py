import itertools
import shutil

import pytest
import torch
from vlm_grpo.models.cpu import thin_products as module
from vlm_grpo.models.cpu.thin_products import compiled_kernel, thin_products
from vlm_grpo.models.group import completions_of

from tests.support.running import Parts, succeed


@pytest.fixture(params=["compiled", "no compiler"])
def notes(request, monkeypatch):
    """Returns the expected finding codes. Every layer is treated as large enough for the kernel."""
    monkeypatch.setattr(module, "MIN_WEIGHT", 1)
    if request.param == "compiled":
        if not shutil.which("gcc"):
            pytest.skip("needs gcc")
        assert callable(compiled_kernel()), compiled_kernel()
        return []
    monkeypatch.setenv("CC", "no-such-compiler -O1")
    monkeypatch.setattr(module, "compiled_kernel", compiled_kernel.__wrapped__)
    return ["kernel-fallback"]


@torch.no_grad()
def test_every_shape_equals_a_linear_layer(notes):
    torch.manual_seed(0)
    for width, outputs in itertools.product((1, 7, 16, 37, 200), (1, 2, 3, 50)):
        layer, found = torch.nn.Linear(width, outputs, bias=outputs != 3), []
        batches = [torch.randn(rows, 1, width) for rows in (0, 1, 2, 3, 4, 5, 11, 64, 65)]
        batches += [torch.randn(width), torch.randn(width, 6).T, torch.randn(5, 2 * width)[:, ::2]]
        with thin_products(layer, found.append):
            ours = [layer(batch) for batch in batches]
            with pytest.raises(RuntimeError, match="shapes"):
                layer(torch.randn(2, 2 * width))
        assert "forward" not in vars(layer) and [note.code for note in found] == notes
        torch.testing.assert_close(ours, [layer(batch) for batch in batches], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.slow
def test_the_samples_are_those_of_the_plain_path(tiny, mixed, notes, replay, recwarn):
    values = {"use_peft": True, "beta": 0}
    ours = Parts(tiny("qwen2_5_vl"), mixed, replay_decoding=replay, **values).disturb().sample()
    plain = Parts(tiny("qwen2_5_vl"), mixed, share_prompt=False, **values).disturb().sample()
    for one, expected in zip(completions_of(ours), completions_of(plain), strict=True):
        assert one.token_ids == expected.token_ids
        assert one.sampler_logprobs == pytest.approx(expected.sampler_logprobs, abs=2e-5)
    assert any("kernel-fallback" in str(warning.message) for warning in recwarn) == bool(notes)


def test_a_failing_compiler_is_reported_in_one_note(run, monkeypatch):
    monkeypatch.setattr(module, "MIN_WEIGHT", 1)
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(module, "compiled_kernel", compiled_kernel.__wrapped__)
    assert succeed("train", **run).codes("note").count("kernel-fallback") == 1
