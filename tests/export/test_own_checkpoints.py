import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers as hf
from peft import PeftModel
from safetensors.torch import load_file, save_file
from vlm_grpo.data.templates import DEFAULT_TEMPLATE
from vlm_grpo.tools.export import shards
from vlm_grpo.tools.export.usage import read_usage

from tests.support.exports import assert_close, contents, export, load, logits, prompt, refused
from tests.support.loopback_server import serving
from tests.support.running import REWARDS, command, succeed, weights_of


@pytest.fixture(scope="module")
def train(tiny, mixed, tmp_path_factory):
    def train(model_type="qwen2_5_vl", **values):
        folder = tmp_path_factory.mktemp("run") / "run"
        settings = {"model_name_or_path": tiny(model_type), "data_file_paths": mixed, "output_dir": folder}
        settings |= {"reward_funcs": f"{REWARDS}:spread", "prompts_per_step": 2, "num_generations": 4, "beta": 0}
        settings |= {"max_completion_length": 4, "learning_rate": 1e-3, "max_steps": 1, "use_cpu": True}
        succeed("train", **settings | values)
        return folder

    return train


@pytest.fixture(scope="module")
def full(train):
    return train(max_steps=2, save_steps=1, hf_interval=1, max_pixels=3136, min_pixels=784)


@pytest.fixture(scope="module")
def lora(train):
    return train(use_peft=True, use_rslora=True, format_prompt="r1v")


@pytest.fixture
def copy(full, tmp_path):
    return shutil.copytree(full / "checkpoint-2", tmp_path / "moved")


@pytest.mark.parametrize("part", [".", "checkpoint-2", "hf-step-2"])
@pytest.mark.slow
def test_an_export_is_the_trained_model_with_all_that_it_needs(full, tiny, tmp_path, part):
    before, out = contents(full), tmp_path / "out"
    result = export(full / part, out)
    assert result.json["step"] == 2 and result.json["changed_tensors"] > 40 and result.codes() == []
    assert_close(logits(out), logits(full))
    assert weights_of(out).keys() == weights_of(tiny("qwen2_5_vl")).keys()
    assert contents(full) == before and os.listdir(tmp_path) == ["out"]
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    usage = read_usage(out)
    assert (usage.max_pixels, usage.reply_box_frame, usage.question_template) == (
        3136,
        "resized",
        DEFAULT_TEMPLATE,
    )
    assert str(full.parent.parent) not in "".join(
        path.read_text() for path in [*out.glob("*.json"), out / "README.md"]
    )


def test_a_moved_checkpoint_exports_its_processor_limits_and_end_tokens(copy, tmp_path):
    export(copy, out := tmp_path / "out", max_shard_size="100KB")
    assert len(list(out.glob("model-*.safetensors"))) > 3
    assert_close(logits(out), logits(copy))
    assert json.loads((out / "preprocessor_config.json").read_text())["size"]["longest_edge"] == 3136
    assert prompt(out)["image_grid_thw"].prod() * 14 * 14 <= 3136
    generation, tokenizer = hf.GenerationConfig.from_pretrained(out), hf.AutoTokenizer.from_pretrained(out)
    assert generation.repetition_penalty == 1.05 and {200, tokenizer.eos_token_id} <= set(generation.eos_token_id)
    first, second, *_ = sorted(out.glob("model-*.safetensors"))
    shutil.copy(first, second)
    assert command("checkpoint", "inspect", out).json["foreign"] == [second.name]


def test_an_unfinished_run_resolves_to_its_newest_checkpoint(full, tmp_path):
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(full / name, tmp_path / name)
    found = succeed("checkpoint", "inspect", tmp_path).json
    expected = {"kind": "vlm-grpo", "step": 2, "complete": True, "resumable": True, "lora": False, "missing": []}
    assert found.items() >= expected.items() and found["path"].endswith("checkpoint-2")


def test_inspecting_needs_no_torch(full):
    code = "import sys, vlm_grpo.cli.main as m; sys.exit(m.main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "checkpoint", "inspect", full]).returncode == 0


def test_lora_is_merged_or_kept(lora, tiny, tmp_path):
    base = tiny("qwen2_5_vl")
    trained = logits(base, PeftModel.from_pretrained(load(base), lora / "checkpoint-1"))
    assert (trained - logits(base)).abs().max() > 0.01
    assert export(lora / "checkpoint-1", tmp_path / "merged").json["changed_tensors"] == 14
    assert not (tmp_path / "merged/adapter_config.json").exists()
    assert_close(logits(tmp_path / "merged"), trained, 1e-5)
    export(lora, kept := tmp_path / "kept", keep_adapter=True)
    assert_close(logits(kept, PeftModel.from_pretrained(load(base), kept)), trained)
    assert read_usage(kept).format_prompt == str(kept / "format_prompt.jinja")


def test_an_adapter_needs_its_own_base(lora, tiny, tmp_path):
    assert (
        refused(lora / "checkpoint-1", tmp_path, base_model=tiny("qwen2_5_vl", 1)).error["code"] == "base-mismatch"
    )
    assert refused(lora / "checkpoint-1", tmp_path, base_model=tmp_path / "gone").error["code"] == "base-missing"


def test_an_adapter_on_an_adapter_is_merged_with_both(train, lora, tmp_path):
    second = train(model_name_or_path=lora / "checkpoint-1", use_peft=True)
    export(second / "checkpoint-1", tmp_path / "out")
    assert_close(logits(tmp_path / "out"), logits(second), 1e-5)


def test_an_adapter_on_an_adapter_is_kept_only_with_a_base_that_holds_the_first(train, lora, tiny, tmp_path):
    second = train(model_name_or_path=lora / "checkpoint-1", use_peft=True)
    for source in (second, second / "checkpoint-1"):
        assert "--base_model" in refused(source, tmp_path, keep_adapter=True).error["fix"]
        wrong = refused(source, tmp_path, keep_adapter=True, base_model=tiny("qwen2_5_vl"))
        assert wrong.error["code"] == "base-mismatch"
    export(lora / "checkpoint-1", first := tmp_path / "first")
    export(second, kept := tmp_path / "kept", keep_adapter=True, base_model=first)
    assert json.loads((kept / "adapter_config.json").read_text())["base_model_name_or_path"] == str(first)
    assert_close(logits(kept, PeftModel.from_pretrained(load(first), kept)), logits(second), 1e-5)


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5_moe", "internvl"])
@pytest.mark.slow
def test_a_bf16_run_exports_its_bf16_weights_or_its_fp32_master_weights(train, tmp_path, model_type):
    run = train(model_type, bf16=True, question_template="{Question}")
    assert export(run / "checkpoint-1", tmp_path / "auto").json["dtype"] == "bfloat16"
    assert_close(weights_of(tmp_path / "auto"), weights_of(run))
    export(run, tmp_path / "exact", dtype="float32")
    assert weights_of(tmp_path / "exact").keys() == weights_of(run).keys()
    state, exact = load_file(run / "checkpoint-1/training/optimizer.safetensors"), load(tmp_path / "exact", "auto")
    for name, weight in exact.named_parameters():
        assert_close(weight.data, state[f"master/{name}"])


def test_an_export_without_the_changes_from_training_gets_a_warning(train, tiny, tmp_path):
    assert "export-equals-base" in export(train(learning_rate=0), tmp_path / "same").codes("warning")
    assert "export-rounded" in export(train(learning_rate=1e-5), tmp_path / "lost", dtype="bfloat16").codes(
        "warning"
    )
    assert export(tiny("idefics3"), tmp_path / "plain").codes("note") == ["template-unknown", "base-unknown"]


def test_damaged_weights_are_reported_and_a_missing_optimizer_does_not_prevent_an_export(copy, tmp_path):
    (copy / "training/optimizer.safetensors").unlink()
    found = succeed("checkpoint", "inspect", copy).json
    assert (found["complete"], found["resumable"], found["missing"]) == (True, False, ["optimizer.safetensors"])
    export(copy, tmp_path / "out")
    os.truncate(copy / "model.safetensors", 20_000)
    assert command("checkpoint", "inspect", copy).json["damaged"] == ["model.safetensors"]
    assert refused(copy, tmp_path).error["file"].endswith("model.safetensors")
    (copy / "model.safetensors").unlink()
    assert refused(copy, tmp_path).error["code"] == "shard-missing"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("model.norm.weight", None, "1 missing, such as model.language_model.norm.weight"),
        ("model.norm.weight", torch.ones(3), "1 misshapen"),
        ("score.weight", torch.ones(3), "1 unexpected, such as score.weight"),
        ("model.norm.weight", torch.full([64], torch.nan), "model.norm.weight has values that are not finite"),
    ],
)
def test_weights_that_do_not_fit_are_refused(copy, tmp_path, name, value, words):
    (copy / "checkpoint.json").unlink()
    tensors = weights_of(copy) | {name: value}
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, copy / "model.safetensors")
    assert words in refused(copy, tmp_path).error["message"]


def test_only_an_earlier_export_is_ever_replaced(copy, tmp_path):
    def code(output, **values):
        return command("checkpoint", "export", copy, output_dir=output, **values).error["code"]

    (notes := tmp_path / "notes").mkdir()
    (notes / "mine.txt").write_text("mine")
    for output in (copy, copy / "inside", tmp_path, notes, notes / "mine.txt", notes / "mine.txt/below"):
        assert code(output, overwrite_output_dir=True) == "output-dir-in-use"
    export(copy, out := tmp_path / "out")
    assert code(out) == "output-dir-in-use"
    assert export(copy, out, overwrite_output_dir=True, dtype="float16").json["dtype"] == "float16"
    assert load(out, "auto").dtype == torch.float16
    assert sorted(os.listdir(tmp_path)) == ["moved", "notes", "out"] and os.listdir(notes) == ["mine.txt"]


def test_a_stopped_or_faulty_write_leaves_the_earlier_export(copy, tmp_path, monkeypatch):
    def stopped(tensors, path, metadata):
        save_file(tensors, path, metadata)
        signal.raise_signal(signal.SIGTERM)

    def flipped(tensors, path, metadata):
        save_file({name: -tensor for name, tensor in tensors.items()}, path, metadata)

    export(copy, out := tmp_path / "out")
    before = contents(tmp_path)
    for save, status in ((stopped, 143), (flipped, 1)):
        monkeypatch.setattr(shards, "save_file", save)
        assert command("checkpoint", "export", copy, output_dir=out, overwrite_output_dir=True).status == status
        assert contents(tmp_path) == before and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(
    ("exists_in_public", "public", "status"), [(False, None, 0), (True, None, 2), (True, True, 0)]
)
def test_an_upload_is_private_unless_asked(copy, tmp_path, monkeypatch, exists_in_public, public, status):
    def hub(call):
        if "/preupload/" in call.path:
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in call.json["files"]
            ]
            return 200, {"files": files}
        if "/commit/" in call.path:
            return 200, {"commitUrl": f"{url}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {"url": f"{url}/me/model", "id": "me/model", "private": not exists_in_public}

    with serving(hub) as (url, calls):
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        (out := tmp_path / "out").mkdir()
        (out / "vlm_grpo.json").write_text("{}")
        (out / "notes.md").write_text("mine")
        values = {"upload": "me/model", "public": public, "overwrite_output_dir": True}
        result = command("checkpoint", "export", copy, output_dir=out, **values)
    assert result.status == status, result.stderr
    created = next(call.json for call in calls if call.path == "/api/repos/create")
    assert (created.get("private") or created.get("visibility") == "private") == (not public)
    lines = [json.loads(line) for call in calls if "/commit/" in call.path for line in call.body.splitlines()]
    sent = {line["value"]["path"] for line in lines if line["key"] == "file"}
    assert sent == (set() if status else set(os.listdir(out)) - {"notes.md", "vlm_grpo.json.earlier"})
    assert (out / "notes.md").read_text() == "mine"
    assert "hf_made_up" not in result.stderr


def test_a_damaged_checkpoint_names_the_newest_complete_one(full, tmp_path):
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(full / name, tmp_path / name)
    (tmp_path / "checkpoint-2/model.safetensors").write_bytes(b"half")
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        assert command("checkpoint", "inspect", folder).json["newest_whole"] == str(tmp_path / "checkpoint-1")
    assert (
        "checkpoint-1"
        in command("checkpoint", "export", tmp_path, output_dir=tmp_path.with_name("out")).error["fix"]
    )
