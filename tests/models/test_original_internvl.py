"""InternVL's original checkpoints, as VLM-R1 saves them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from vlm_grpo.data.example import Example, Media, Message
from vlm_grpo.models.encoding import PROBE
from vlm_grpo.training.model_setup import open_model

from tests.support.published_layouts import edit_json, original_internvl_tensors, published_tensors, write_weights
from tests.support.running import assert_same_weights, command, metrics_of, settings_of, succeed, weights_of
from tests.support.tiny_models import byte_tokenizer, internvl


@pytest.fixture
def original(tmp_path):
    """The folder, and the tensors that an -hf checkpoint of the same model would have."""
    folder = tmp_path / "original"
    tokenizer = byte_tokenizer(
        ["<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>", "<|video_pad|>"], "<|im_end|>"
    )
    tokenizer.save_pretrained(folder)
    config = internvl("internvl")[0]
    config.tie_word_embeddings, config.vision_config.attention_bias = False, True
    torch.manual_seed(0)
    tensors = published_tensors(AutoModelForImageTextToText.from_config(config))
    write_weights(folder, original_internvl_tensors(tensors))
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    stored = {
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "llm_config": config.text_config.to_diff_dict() | {"architectures": ["Qwen2ForCausalLM"]},
        "vision_config": vision | {"image_size": 32, "patch_size": 8, "qkv_bias": True, "qk_normalization": False},
        "downsample_ratio": 0.5,
        "max_dynamic_patch": 2,
        "ps_version": "v2",
        "template": "internvl2_5",
    }
    (folder / "config.json").write_text(json.dumps(stored))
    (folder / "configuration_internvl_chat.py").write_text("raise SystemExit('remote code ran')")
    return folder, tensors


def rendered(folder, *messages):
    return open_model(settings_of(model_name_or_path=folder))[1].render(Example(messages, "", "", PROBE))


def test_prompts_have_the_originals_system_message_unless_the_row_has_one(original):
    folder, question = original[0], Message("user", (Media(b""), "Where?"))
    rest = "<|im_end|>\n<|im_start|>user\n<IMG_CONTEXT>\nWhere?<|im_end|>\n<|im_start|>assistant\n"
    assert rendered(folder, question).startswith("<|im_start|>system\n你是书生·万象，英文名是InternVL，")
    assert rendered(folder, Message("system", ("Be brief.",)), question) == f"<|im_start|>system\nBe brief.{rest}"
    edit_json(folder / "config.json", system_message=(own := 'Say "{{ 1 }}" %} \\n\n'))
    assert rendered(folder, question) == f"<|im_start|>system\n{own}{rest}"
    edit_json(folder / "config.json", template="Hermes-2")
    assert rendered(folder, question).endswith("Where?<|im_end|><|im_start|>assistant\n")


@pytest.mark.parametrize("trust", [False, True])
def test_the_export_is_the_same_model_in_the_hf_format(original, tmp_path, trust):
    (folder, tensors), out = original, tmp_path / "out"
    succeed("checkpoint", "export", folder, *["--trust_remote_code"] * trust, output_dir=out)
    torch.testing.assert_close(weights_of(out), tensors, rtol=0, atol=0)
    assert (
        not list(out.glob("*.py"))
        and not AutoModelForImageTextToText.from_pretrained(out).config.tie_word_embeddings
    )
    chat = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
    assert "书生·万象" in AutoProcessor.from_pretrained(out).apply_chat_template(chat)
    assert command("serve", folder).error["code"] == "export-needed"


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_an_original_checkpoint_trains_and_resumes_as_its_export_does(original, run, tmp_path, lora):
    succeed("checkpoint", "export", original[0], output_dir=tmp_path / "converted")
    run |= {"use_peft": lora, "lr_scheduler_type": "constant", "prompts_per_step": 6}
    succeed("train", **run | {"model_name_or_path": tmp_path / "converted", "output_dir": tmp_path / "twin"})
    run["model_name_or_path"] = original[0]
    succeed("train", **run | {"max_steps": 1})
    succeed("train", **run, resume_from_checkpoint=True)
    assert all(step["grad_norm"] > 0 for step in metrics_of(run))
    assert_same_weights(run["output_dir"], tmp_path / "twin")
    succeed("checkpoint", "export", run["output_dir"] / "checkpoint-2", output_dir=tmp_path / "out")
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(run["output_dir"]))


def test_an_adapter_of_vlm_r1_is_merged_completely(original, run, tmp_path):
    (folder, tensors), adapter = original, tmp_path / "adapter"
    modules = {"language_model.model.layers.0.self_attn.q_proj": None, "mlp1.3": "multi_modal_projector.linear_2"}
    factors = {"A": torch.ones(2, 64), "B": torch.full((64, 2), 0.01)}
    adapter.mkdir()
    saved = {f"base_model.model.{m}.lora_{side}.weight": t.clone() for m in modules for side, t in factors.items()}
    save_file(saved, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj", "mlp1.3"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(folder)}))

    succeed("checkpoint", "export", adapter, output_dir=tmp_path / "out")
    for module, converted in modules.items():
        name = f"{converted or module}.weight"
        torch.testing.assert_close(weights_of(tmp_path / "out")[name], tensors[name] + 0.02)
    succeed("train", **run | {"model_name_or_path": adapter, "max_steps": 1, "learning_rate": 0})
    torch.testing.assert_close(weights_of(run["output_dir"]), weights_of(tmp_path / "out"))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"llm_config": {"architectures": ["InternLM2ForCausalLM"]}}, "InternLM2ForCausalLM"),
        ({"use_llm_lora": 16}, "unmerged LoRA"),
        ({"ps_version": "v1"}, "ps_version"),
        ({"template": "phi3-chat"}, "no chat template"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_the_reason(original, run, tmp_path, changes, reason):
    folder = shutil.copytree(original[0], tmp_path / "other")
    edit_json(folder / "config.json", **changes)
    result = command("train", **run | {"model_name_or_path": folder})
    assert result.status == 2 and reason in result.error["message"]
