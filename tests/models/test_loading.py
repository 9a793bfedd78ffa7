import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support.plain_forward import load_unmodified
from tests.support.running import Parts, command, succeed, weights_of


@pytest.fixture
def copied(run, tmp_path):
    run["model_name_or_path"] = shutil.copytree(run["model_name_or_path"], tmp_path / "internvl-glm")
    return run["model_name_or_path"]


def test_the_family_comes_from_the_config_not_the_path(run, copied):
    assert "Model: qwen2_5_vl" in succeed("train", **run).stderr


@pytest.mark.parametrize("damage", ["missing", "misshapen"])
def test_weights_that_would_be_random_are_refused(run, copied, damage):
    weights = weights_of(copied)
    name = next(name for name in weights if name.endswith("q_proj.weight"))
    weights.pop(name) if damage == "missing" else weights.update({name: torch.zeros(2, 2)})
    save_file(weights, copied / "model.safetensors", {"format": "pt"})
    result = command("train", **run)
    assert (result.status, result.error["code"]) == (2, "weights-missing")


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_model_file_is_bad_input(run, copied, file):
    (copied / file).write_bytes((copied / file).read_bytes()[:200])
    result = command("train", **run)
    assert (result.status, result.error["code"]) == (2, "model-unreadable")


def test_remote_code_does_not_run_by_default(run, copied, tmp_path):
    (copied / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (copied / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    assert command("train", **run).status == 2
    assert not (tmp_path / "ran").exists()


def test_a_generation_config_that_transformers_would_not_save_survives(run, copied):
    (copied / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.1, "eos_token_id": [200, 201]}')
    succeed("train", **run)
    saved = json.loads((run["output_dir"] / "generation_config.json").read_text())
    assert (saved["top_k"], saved["eos_token_id"]) == (1, [200, 201])


def test_training_from_a_lora_folder_uses_the_merged_model_as_the_reference(run, mixed):
    succeed("train", **run | {"learning_rate": 0.05}, use_peft=True)
    parts = Parts(run["output_dir"] / "checkpoint-2", mixed, use_peft=True)
    merged, base = Parts(run["output_dir"], mixed), Parts(run["model_name_or_path"], mixed)

    def reference_logprobs(one):
        groups = parts.sample([1])
        one.gradients(groups)
        return groups[0].completions[0].reference_logprobs

    assert reference_logprobs(parts) == pytest.approx(reference_logprobs(merged), abs=1e-4)
    assert reference_logprobs(parts) != pytest.approx(reference_logprobs(base), abs=1e-2)


def test_lora_targets(tiny, mixed, run):
    def adapted(**values):
        policy = Parts(tiny("idefics3"), mixed, use_peft=True, lora_target_modules="q_proj", **values).policy
        return {policy.family.part_of(name) for name in policy.trainable()}

    assert adapted() == {"tower", "language"}
    assert adapted(freeze_vision_modules=True) == {"language"}
    assert "q_proj" in command("train", **run, use_peft=True, lora_target_modules="qproj").error["fix"]


def test_flash_attention_falls_back_with_a_note(run):
    assert "flash-attn-fallback" in succeed("train", **run, attn_implementation="flash_attention_2").codes("note")
    assert load_unmodified(run["output_dir"]).config.get_text_config()._attn_implementation == "sdpa"


def test_an_adapter_on_a_tied_head_does_not_change_the_embeddings(run, copied, mixed, tmp_path):
    from peft import LoraConfig, get_peft_model

    model = load_unmodified(copied)
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.get_input_embeddings().weight
    model.save_pretrained(copied)
    adapted = get_peft_model(
        load_unmodified(copied), LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ours, tokens = Parts(tmp_path / "adapter", mixed, share_prompt=False).policy.model, torch.arange(9)[None]
    torch.testing.assert_close(ours(tokens).logits, adapted.eval()(input_ids=tokens).logits, rtol=0, atol=1e-4)
    assert not ours.use_kernels
