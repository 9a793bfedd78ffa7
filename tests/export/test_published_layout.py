"""Every saved model has the tensor names and shapes of the published checkpoint."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForImageTextToText
from vlm_grpo.training.model_setup import open_model

from tests.support.published_layouts import edit_json, layout_of, published_tensors, write_weights
from tests.support.running import Parts, command, settings_of, succeed, weights_of
from tests.support.tiny_models import BUILDERS

FAMILIES = ["qwen3_vl_moe", "qwen3_5", "glm4v_moe", "gemma3", "gemma4", "llava_onevision", "internvl"]


@pytest.fixture
def published(tiny, tmp_path):
    def make(family):
        folder, config = shutil.copytree(tiny(family), tmp_path / "published"), BUILDERS[family](family)[0]
        if family == "qwen3_vl_moe":  # so that the two layouts differ in shape
            config.text_config.moe_intermediate_size = 24
        config.save_pretrained(folder)
        if family == "internvl":  # the files have their own head, but the config keeps the default, tied
            config.tie_word_embeddings = False
            edit_json(folder / "config.json", tie_word_embeddings=None)
        torch.manual_seed(0)
        write_weights(folder, published_tensors(AutoModelForImageTextToText.from_config(config)))
        return folder

    return make


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_run_and_its_export_keep_the_layout(published, run, tmp_path, family, lora):
    base, folder = published(family), run["output_dir"]
    run |= {"model_name_or_path": base, "use_peft": lora, "prompts_per_step": 6, "save_total_limit": 1}
    succeed("train", **run | {"max_steps": 1})
    succeed("train", **run, resume_from_checkpoint=True)
    exported = succeed("checkpoint", "export", folder / "checkpoint-2", output_dir=tmp_path / "out")

    assert layout_of(folder) == layout_of(tmp_path / "out") == layout_of(base)
    assert exported.json["changed_tensors"] > 0
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(folder))
    untrained = {name: tensor for name, tensor in weights_of(base).items() if name.startswith("mtp.")}
    assert all(torch.equal(weights_of(folder)[name], tensor) for name, tensor in untrained.items())
    for saved in (folder, tmp_path / "out") if family == "internvl" else ():
        assert json.loads((saved / "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5", "llava_onevision"])
def test_what_transformers_saved_is_exported_as_published(published, tmp_path, family):
    """Other trainers and the first release save tensors in the in-memory layout, and omit unused tensors."""
    base, saved = published(family), tmp_path / "saved"
    AutoModelForImageTextToText.from_pretrained(base).save_pretrained(saved, save_original_format=False)
    assert layout_of(saved) != layout_of(base)
    succeed("checkpoint", "export", saved, base_model=base, output_dir=tmp_path / "out")
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(base), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "glm4v_moe", "gemma4", "internvl"])
def test_vllm_is_sent_the_published_tensors_with_their_buffers(published, mixed, family):
    parts = Parts(base := published(family), mixed, beta=0)
    sent = dict(parts.learner.engine.file_tensors(for_vllm=True))
    torch.testing.assert_close(sent, weights_of(base), rtol=0, atol=0)
    assert parts.policy.model.config.tie_word_embeddings == (not any("lm_head" in name for name in sent))


def test_glms_flat_config_is_read_and_exported_nested(tiny, run, tmp_path):
    folder = shutil.copytree(tiny("glm4v"), tmp_path / "flat")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope["rope_theta"], "partial_rotary_factor": 0.5, "model_type": "glm4v"}
    text["rope_scaling"] = {"type": "default", "mrope_section": rope["mrope_section"]}
    edit_json(folder / "config.json", **text, text_config=None)
    # A misread config describes a model of 9B parameters, so check the size before any weight is allocated.
    assert open_model(settings_of(model_name_or_path=folder))[0].family.config.text_config.hidden_size == 64

    succeed("train", **run | {"model_name_or_path": tiny("glm4v"), "output_dir": tmp_path / "twin"})
    succeed("train", **run | {"model_name_or_path": folder})
    torch.testing.assert_close(weights_of(run["output_dir"]), weights_of(tmp_path / "twin"), rtol=0, atol=0)
    assert command("serve", folder).error["code"] == "export-needed"
    succeed("checkpoint", "export", folder, output_dir=tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["text_config"]["hidden_size"] == 64


@pytest.mark.slow
def test_reading_many_tensors_does_not_map_their_file_for_each(tmp_path):
    write_weights(tmp_path, {f"w{number}": torch.zeros(50_000) for number in range(200)})
    program = f"""
import pathlib, re, resource
from vlm_grpo.tools.export.tensors import read_files
used = int(re.search(r"VmData:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (500 << 20),) * 2)
print(len([one.read() for one in read_files([pathlib.Path({str(tmp_path / "model.safetensors")!r})]).values()]))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "200\n"
