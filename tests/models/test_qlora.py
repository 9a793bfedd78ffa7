"""`--load_in_4bit`, from loading to export."""

import json
import shutil
import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file
from vlm_grpo.models import quantization
from vlm_grpo.models.group import completions_of
from vlm_grpo.models.quantization import count_weights, quantized_layers
from vlm_grpo.models.quantization_record import RECORD_FILE

from tests.pretend_cuda import on_pretend_cuda
from tests.pretend_cuda.checks import assert_shared_prompts
from tests.support.exports import assert_close, export, load, logits
from tests.support.rows import read_jsonl
from tests.support.running import (
    REWARDS,
    Parts,
    assert_same_gradients,
    assert_same_weights,
    command,
    exhaustive,
    metrics_of,
    succeed,
)

QLORA = {"use_peft": True, "load_in_4bit": True, "lora_r": 4}


@pytest.fixture(scope="module")
def trained(tiny, mixed, tmp_path_factory):
    """The settings of a finished run."""
    run = {
        "model_name_or_path": tiny("qwen2_5_vl"),
        "data_file_paths": mixed,
        "val_file_paths": mixed,
        "output_dir": tmp_path_factory.mktemp("qlora") / "run",
        "reward_funcs": f"{REWARDS}:spread",
        "question_template": "{Question}",
        "prompts_per_step": 2,
        "num_generations": 4,
        "max_completion_length": 6,
        "learning_rate": 1e-2,
        "max_steps": 2,
        "save_steps": 1,
        "use_cpu": True,
    } | QLORA
    succeed("train", **run)
    return run


@pytest.mark.parametrize("family", ["qwen2_5_vl", *exhaustive("qwen3_vl", "qwen3_5", "idefics3", "gemma4")])
@pytest.mark.slow
def test_sampler_learner_and_reference_equal_lora_on_the_dequantized_model(tiny, mixed, family, recwarn):
    values = {"beta": 0.3, "gradient_checkpointing": True, "lora_target_modules": "q_proj,k_proj,gate_proj"}
    ours = Parts(tiny(family), mixed, **values, **QLORA).disturb()
    dense = Parts(tiny(family), mixed, **values, **QLORA | {"load_in_4bit": False}).disturb()
    layers = quantized_layers(ours.policy.model)
    assert {ours.policy.family.part_of(name) for name in layers} == {"language"}
    assert {"q_proj", "up_proj"} <= {name.rpartition(".")[2] for name in layers}  # with and without an adapter
    assert ours.learner.reference.model is ours.policy.model
    assert count_weights(ours.policy.model) == dense.policy.model.num_parameters()
    for name, layer in layers.items():
        weight = dense.policy.model.get_submodule(name).weight
        assert layer.packed.nbytes + layer.scales.nbytes == weight.numel() * 4.5 / 8
        weight.data = dequantize_4bit(*quantize_4bit(weight.data.bfloat16().float(), quant_type="nf4"))

    groups, expected = ours.sample(), dense.sample()
    assert [one.token_ids for one in completions_of(groups)] == [one.token_ids for one in completions_of(expected)]
    (losses, gradients), (dense_losses, dense_gradients) = ours.gradients(groups), dense.gradients(expected)
    assert losses["sampler_gap"] < 1e-5 < losses["kl"] == pytest.approx(dense_losses["kl"], rel=1e-3)
    assert_same_gradients(gradients, dense_gradients)
    assert family != "qwen2_5_vl" or not any("kernel-fallback" in str(one.message) for one in recwarn)


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(trained, tmp_path):
    resumed = trained | {"output_dir": tmp_path, "resume_from_checkpoint": trained["output_dir"] / "checkpoint-1"}
    changed = command("train", **resumed | {"load_in_4bit": False, "resume_with_changes": True})
    assert changed.error["code"] == "resume-mismatch"
    succeed("train", **resumed)
    assert_same_weights(tmp_path, trained["output_dir"])


@pytest.mark.slow
def test_every_saved_model_answers_as_the_trained_policy(trained, mixed, tmp_path):
    from vlm_grpo.training.checkpoints.weights import restore_lora

    folder, parts = trained["output_dir"], Parts(trained["model_name_or_path"], mixed, share_prompt=False, **QLORA)
    untrained = logits(folder, parts.policy.model)
    restore_lora(parts.policy, folder / "checkpoint-2")
    expected = logits(folder, parts.policy.model)
    assert (expected - untrained).abs().max() > 0.05

    assert not export(folder / "checkpoint-2", tmp_path / "merged").codes("warning")
    assert export(folder, tmp_path / "adapter", keep_adapter=True).codes("warning") == ["quantized-base"]
    export(tmp_path / "adapter", tmp_path / "from-adapter")
    export(folder, tmp_path / "from-run")
    for model in (folder, *(tmp_path / name for name in ("merged", "from-adapter", "from-run"))):
        assert_close(logits(model), expected, 2e-5)
        assert (model / RECORD_FILE).exists()
    for adapter in (folder / "checkpoint-2", folder / "adapter"):  # the start of a run without load_in_4bit
        assert_close(
            logits(folder, Parts(adapter, mixed, beta=0, share_prompt=False).policy.model), expected, 2e-5
        )
    sent_to_vllm = dict(parts.learner.engine.file_tensors(for_vllm=True))
    torch.testing.assert_close(sent_to_vllm, load_file(folder / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.slow
def test_an_adapter_is_evaluated_in_4_bits_with_the_replies_of_the_final_model(trained, tmp_path, monkeypatch):
    products, forward = [], quantization.QuantizedLinear.forward
    monkeypatch.setattr(quantization.QuantizedLinear, "forward", lambda *a: products.append(1) or forward(*a))
    replies = []
    for name in (".", "checkpoint-2"):
        succeed("eval", trained["output_dir"] / name, output_dir=tmp_path / str(len(replies)), use_cpu=True)
        replies.append(read_jsonl(tmp_path / str(len(replies)) / "predictions.jsonl"))
        assert bool(products) == (name != ".")
    assert replies[0] == replies[1]


@pytest.mark.slow
def test_it_trains_in_bf16_with_cuda_graphs_and_the_export_equals_the_final_model(run, tmp_path):
    result = on_pretend_cuda("train", **run, **QLORA, gradient_checkpointing=True, save_steps=2)
    assert result.status == 0, result.stderr
    assert_shared_prompts(result.device)
    assert metrics_of(run)[1]["kl"] > 0
    export(run["output_dir"] / "checkpoint-2", tmp_path / "out")
    torch.testing.assert_close(
        load(tmp_path / "out").state_dict(), load(run["output_dir"]).state_dict(), rtol=0, atol=0
    )


@pytest.mark.slow
def test_a_rehearsal_moves_only_the_adapter(run):
    assert "In 4 bits" in succeed("check", "--rehearse", **run, **QLORA).stderr


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"use_peft": False, "lora_r": None}, "needs LoRA"),
        ({"engine": "fsdp"}, "FSDP"),
        ({"deepspeed": "zero3"}, "DeepSpeed"),
    ],
)
def test_conflicting_settings_are_refused(values, reason):
    assert reason in command("config", **QLORA | values).error["message"]


def test_colocated_vllm_gets_a_warning():
    assert "quantized-base" in succeed("config", **QLORA, rollout="vllm").codes("warning")


@pytest.mark.slow
def test_unsuitable_models_are_refused(run, tiny, trained, tmp_path):
    prequantized = shutil.copytree(run["model_name_or_path"], tmp_path / "prequantized")
    config = json.loads((prequantized / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (prequantized / "config.json").write_text(json.dumps(config))
    adapter = shutil.copytree(trained["output_dir"] / "adapter", tmp_path / "adapter")
    (adapter / RECORD_FILE).unlink()
    damaged = shutil.copytree(trained["output_dir"] / "adapter", tmp_path / "damaged")
    (damaged / RECORD_FILE).write_text("{")
    for model, reason in [
        (prequantized, "already quantized"),
        (tiny("qwen3_vl_moe"), "fused experts"),
        (trained["output_dir"], "trained with QLoRA"),
        (trained["output_dir"] / "adapter", "trained with QLoRA"),
        (adapter, "is a LoRA adapter"),
        (damaged, "cannot be read"),
    ]:
        assert reason in command("train", **run | QLORA | {"model_name_or_path": model}).error["message"]


def test_a_missing_bitsandbytes_is_reported(run, monkeypatch):
    quantization.bitsandbytes.cache_clear()
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "qlora" in command("train", **run, **QLORA).error["fix"]
