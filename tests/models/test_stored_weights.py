"""A model that is built on the meta device reads the same values as from_pretrained."""

import shutil

import psutil
import pytest
import torch
from transformers import AutoModelForImageTextToText
from vlm_grpo.config.components import PolicyConfig
from vlm_grpo.core.findings import InputError
from vlm_grpo.models.device import Placement
from vlm_grpo.models.loading import fingerprint, load_for_sharding, load_weights
from vlm_grpo.models.stored_weights import values_of
from vlm_grpo.training.model_setup import open_model

from tests.support.published_layouts import edit_json, published_tensors, write_weights
from tests.support.running import settings_of, weights_of
from tests.support.tiny_models import BUILDERS


def loaded(load, folder, dtype=torch.float32):
    settings = settings_of(model_name_or_path=folder)
    return load(PolicyConfig.of(settings), open_model(settings)[0], Placement(torch.device("cpu"), dtype, None))


def published(tiny, folder, family, **text):
    shutil.copytree(tiny(family), folder)
    config = BUILDERS[family](family)[0]
    config.text_config.update(text)
    config.save_pretrained(folder)
    write_weights(folder, published_tensors(AutoModelForImageTextToText.from_config(config), torch.bfloat16))
    return folder


def assert_reads_the_same(folder, dtype=torch.float32):
    lazy, plain = loaded(load_for_sharding, folder, dtype), loaded(load_weights, folder, dtype)
    assert fingerprint(lazy) == fingerprint(plain)
    assert lazy.config.tie_word_embeddings == plain.config.tie_word_embeddings
    torch.testing.assert_close(dict(lazy.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)
    for (name, weight), (other, expected) in zip(lazy.named_parameters(), plain.named_parameters(), strict=True):
        assert name == other and weight.untyped_storage().nbytes() <= 4
        for rows in (range(len(weight)), range(len(weight))[1:3], range(len(weight), len(weight))):
            torch.testing.assert_close(values_of(weight, rows), expected[rows.start : rows.stop], rtol=0, atol=0)


@pytest.mark.parametrize("family", BUILDERS)
def test_every_family_as_transformers_saves_it(tiny, family):
    assert_reads_the_same(tiny(family), torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3_vl_moe", {"moe_intermediate_size": 24}),
        ("qwen3_vl_moe", {}),  # its gate_up_proj is square
        *((family, {}) for family in ("qwen3_5_moe", "glm4v_moe", "qwen2_5_vl", "gemma3", "llava_onevision")),
    ],
)
def test_the_published_layouts(tiny, tmp_path, family, text):
    assert_reads_the_same(published(tiny, tmp_path / "model", family, **text))


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_head_that_is_stored_although_the_config_ties_it(tiny, tmp_path, is_equal):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in weights_of(folder).items()}
    write_weights(folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + (not is_equal)})
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_reads_the_same(folder)


def test_a_missing_weight_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    write_weights(folder, {name: one.clone() for name, one in weights_of(folder).items() if "1.mlp" not in name})
    with pytest.raises(InputError, match="3 weights are missing"):
        loaded(load_for_sharding, folder)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "glm4v_moe"])
def test_experts_take_no_private_memory(tiny, tmp_path, family):
    folder, process = published(tiny, tmp_path / "model", family, moe_intermediate_size=60_000), psutil.Process()
    before = process.memory_info()
    model = loaded(load_for_sharding, folder)
    fingerprint(model)
    after = process.memory_info()
    assert (after.rss - after.shared) - (before.rss - before.shared) < 0.1 * 4 * model.num_parameters()
