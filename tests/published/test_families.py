"""Every family on its published config, vocabulary, template, end tokens and tensor layout."""

import pytest
from transformers import AutoModelForImageTextToText
from vlm_grpo.data.example import Example, Message
from vlm_grpo.models.encoding import PROBE
from vlm_grpo.training.model_setup import open_model

from tests.pretend_cuda import on_pretend_cuda
from tests.published.models import FAMILIES, grounding_settings, published_model
from tests.support.published_layouts import layout_of
from tests.support.rows import read_jsonl, read_rollout, write_jsonl
from tests.support.running import REWARDS, metrics_of, settings_of, succeed

pytestmark = pytest.mark.slow
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def job(shared, family, tmp_path):
    """Settings for a grounding task on the first four rows of the blood cell data."""
    values = grounding_settings(shared, family)
    rows = write_jsonl(tmp_path / "rows.jsonl", read_jsonl(values["data_file_paths"])[:4])
    values |= {"model_name_or_path": published_model(shared, family), "data_file_paths": rows, "use_cpu": True}
    values |= {"prompts_per_step": 2, "num_generations": 4, "max_steps": 2}
    return values | {"output_dir": tmp_path / "run"}


def assert_published_layout(folder, shared, family):
    assert layout_of(folder) == layout_of(published_model(shared, family.removesuffix("_original")))


@every_family
def test_each_family_keeps_the_contract(job):
    tiles = {"max_anyres_num": job.get("max_anyres_num")}
    clauses = succeed("contract", model_name_or_path=job["model_name_or_path"], **tiles).json["clauses"]
    assert len(clauses) == 9 and all(clause["holds"] for clause in clauses)


@every_family
def test_each_familys_cold_start_replies_earn_the_rewards_and_end_as_its_template_does(job):
    template = "<think>a</think><answer>{Answer}</answer>"
    assert not succeed("check", **job, supervised=True, reply_template=template).codes("warning")
    encoder = open_model(settings_of(**job))[1]
    turns = (Message("user", ("?",)), Message("assistant", ("cat",)), Message("user", ("?",)))
    written = encoder.render(Example(turns, "?", "", PROBE))
    *body, end = encoder.reply_tokens("cat")
    assert encoder.reply_text([*body, end]).endswith("cat") and end in encoder.end_ids
    assert written.partition("cat")[2].lstrip().startswith(encoder.tokenizer.decode([end]))


@every_family
def test_each_family_passes_check_trains_on_cuda_earns_rewards_and_exports(job, shared, family, tmp_path):
    assert not succeed("check", **job).codes("warning")
    result = on_pretend_cuda("train", **job)
    assert result.status == 0 and "on cuda:0 in bfloat16" in result.stderr, result.stderr
    assert "plain-path" not in result.codes()
    steps = metrics_of(job)
    assert len(steps) == 2 and all(step["grad_norm"] > 0 and step["rewards/accuracy"] > 0 for step in steps)
    assert min(step["rewards/format"] for step in steps) >= 0.75
    succeed("checkpoint", "export", job["output_dir"], output_dir=tmp_path / "out")
    for folder in (job["output_dir"], tmp_path / "out"):
        assert_published_layout(folder, shared, family)


@every_family
def test_each_family_trains_on_episodes_with_lora_and_exports(job, shared, family, tmp_path):
    kept = ("model_name_or_path", "output_dir", "max_anyres_num", "use_cpu")
    job = {name: job.get(name) for name in kept} | {"env": "maze", "max_turns": 2, "max_completion_length": 6}
    job |= {"use_peft": True, "learning_rate": 1e-2, "reward_funcs": f"{REWARDS}:spread", "temperature": 10}
    succeed("train", **job, prompts_per_step=1, num_generations=4, max_steps=1)
    (step,), (group,) = metrics_of(job), read_rollout(job["output_dir"] / "rollouts/step-000001.jsonl")
    assert step["grad_norm"] > 0 and step["sampler_gap"] < 1e-4
    assert all(0 in completion["loss_mask"] for completion in group["completions"])  # each has an observation
    exported = succeed("checkpoint", "export", job["output_dir"] / "checkpoint-1", output_dir=tmp_path / "out")
    assert exported.json["changed_tensors"] > 0
    assert_published_layout(tmp_path / "out", shared, family)
    assert not AutoModelForImageTextToText.from_pretrained(tmp_path / "out", output_loading_info=True)[1][
        "missing_keys"
    ]


@pytest.mark.parametrize("template", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
def test_other_published_templates_show_system_prompts_and_tool_results(shared, tiny, template):
    file = shared / f"models/templates/{template}.jinja"
    encoder = open_model(settings_of(model_name_or_path=tiny("qwen3_5"), chat_template=file))[1]
    example = Example((Message("system", ("Be brief.",)), Message("user", ("Why?",))), "", "", PROBE)
    observation = encoder.encode_observation(example, [Message("tool", ("It is 7.",))])
    text = encoder.render(example) + encoder.tokenizer.decode(observation.token_ids)
    assert "Be brief." in text and "It is 7." in text and "{'" not in text
