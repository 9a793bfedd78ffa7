"""Each family on vLLM: after a sync the sampler matches the learner, and vLLM loads the export."""

import json
import shutil

import pytest
import torch
from vllm import LLM, SamplingParams
from vlm_grpo.models.families.gemma import Gemma3Family, Gemma4Family

from tests.published.models import FAMILIES, grounding_settings, published_model
from tests.support.episodes import GAMES
from tests.support.plain_forward import load_unmodified
from tests.support.published_layouts import edit_json
from tests.support.rows import read_jsonl, video_rows, write_jsonl
from tests.support.running import command, succeed


@pytest.fixture
def run(run):
    return run | {"rollout": "vllm", "max_steps": 2, "save_strategy": "no", "vllm_max_model_len": 2048}


def assert_vllm_loads(export):
    """vLLM loads the export from its files, and computes the same log-probs as transformers."""
    tokens = list(range(30, 40))
    llm = LLM(str(export), dtype="float32", max_model_len=64, language_model_only=True, skip_tokenizer_init=True)
    try:
        sampling = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
        reply = llm.generate([{"prompt_token_ids": tokens}], sampling, use_tqdm=False)[0].outputs[0]
    finally:
        llm.llm_engine.engine_core.shutdown()
    with torch.no_grad():
        expected = load_unmodified(export).float()(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
    assert reply.logprobs[0][reply.token_ids[0]].logprob == pytest.approx(float(expected.max()), abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_published_model_samples_and_its_export_loads(run, shared, family, tmp_path, assert_no_gap):
    values = grounding_settings(shared, family)
    rows = write_jsonl(tmp_path / "rows.jsonl", read_jsonl(values["data_file_paths"])[:2])
    # At this temperature the replies differ, and their tokens are far from certain.
    run |= {"model_name_or_path": published_model(shared, family), "data_file_paths": rows, "temperature": 2}
    run |= {name: values.get(name) for name in ("image_folders", "max_pixels", "max_anyres_num")}
    succeed("train", **run | {"prompts_per_step": 2, "learning_rate": 1e-3})
    assert_no_gap(run, steps=2)
    succeed("checkpoint", "export", run["output_dir"], output_dir=tmp_path / "out")
    assert_vllm_loads(tmp_path / "out")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_published_model_samples_on_a_long_video(run, shared, family, tmp_path, assert_no_gap):
    run |= {"model_name_or_path": published_model(shared, family), "temperature": 2, "max_pixels": 64 * 64}
    succeed("train", **run | {"data_file_paths": video_rows(tmp_path, frames=120), "prompts_per_step": 2})
    assert_no_gap(run, steps=2)


def test_vllm_samples_on_a_long_video_beside_an_image(run, tiny, tmp_path, assert_no_gap):
    run |= {"model_name_or_path": tiny("qwen2_5_vl"), "data_file_paths": video_rows(tmp_path, frames=120)}
    succeed("train", **run | {"prompts_per_step": 2})
    assert_no_gap(run, steps=2)


@pytest.mark.parametrize("family", ["glm4v_moe", "qwen3_5"])
def test_a_random_model_samples_on_rows_with_zero_one_and_two_images(run, tiny, family, assert_no_gap):
    """Its weights are large enough for any difference to show."""
    succeed("train", **run | {"model_name_or_path": tiny(family)})
    assert_no_gap(run, steps=2)


@pytest.mark.parametrize(("family", "family_class"), [("gemma3", Gemma3Family), ("gemma4", Gemma4Family)])
def test_gemma_differs_only_by_the_causal_image_attention_of_vllms_cpu_kernel(
    run, tiny, family, family_class, tmp_path, monkeypatch, assert_no_gap
):
    run |= {"model_name_or_path": (model := shutil.copytree(tiny(family), tmp_path / "model"))}
    # For Gemma 4's per-layer inputs an image token counts as padding, which vLLM takes to be token 0.
    text = json.loads((model / "config.json").read_text())["text_config"]
    edit_json(model / "config.json", text_config=text | {"pad_token_id": 0})
    assert command("train", **run | {"output_dir": tmp_path / "stopped"}).error["code"] == "sampler-mismatch"
    monkeypatch.setattr(family_class, "image_attention", lambda *_: "causal")
    succeed("train", **run)
    assert_no_gap(run, steps=2)


def test_gemma3_runs_episodes_with_new_images(run, tiny, monkeypatch, assert_no_gap):
    monkeypatch.setattr(Gemma3Family, "image_attention", lambda *_: "causal")  # as vLLM's CPU kernel is
    # A random model samples the image's start marker, which vLLM would take for an image.
    monkeypatch.setattr(
        Gemma3Family, "placeholder_ids", lambda self: {self.config.image_token_id, self.config.boi_token_id}
    )
    run |= {"model_name_or_path": tiny("gemma3"), "data_file_paths": None, "question_template": None}
    succeed("train", **run, env=f"{GAMES}:Gallery", max_turns=3)
    assert_no_gap(run, steps=2)


def test_onevision_with_several_images_is_refused_since_vllm_tiles_them(run, tiny):
    result = command("train", **run | {"model_name_or_path": tiny("llava_onevision")})
    assert result.error["code"] == "vllm-prompt-mismatch"


def test_a_sampler_with_the_wrong_head_stops_the_run(run, tiny):
    """The checksums pass, since every tensor arrives."""
    tied = {"hf_overrides": {"tie_word_embeddings": True}}
    result = command("train", **run | {"model_name_or_path": tiny("glm4v")}, vllm_engine_kwargs=tied)
    assert (result.status, result.error["code"]) == (1, "sampler-mismatch")
    assert "output heads" in result.error["message"] and not (run["output_dir"] / "metrics.jsonl").exists()
