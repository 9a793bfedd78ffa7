import copy
import json
import shutil

import pytest
import yaml
from transformers import AutoConfig
from vlm_grpo.models.families.registry import family_for
from vlm_grpo.tools.plan.published import PUBLISHED
from vlm_grpo.training.memory import estimate
from vlm_grpo.training.memory.shapes import ModelShape

from tests.support.running import command, succeed

THREE_B, SEVEN_B = "Qwen/Qwen2.5-VL-3B-Instruct", "Qwen/Qwen2.5-VL-7B-Instruct"
LONG = {"prompts_per_step": 64, "max_completion_length": 4096, "use_peft": True}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def plan(model, device_gb, **values):
    return succeed("plan", model_name_or_path=model, device_memory_gb=device_gb, **values)


def learning_changes(result):
    return {one["name"] for one in result.json["choices"] if one["changes_learning"]}


@pytest.mark.parametrize(
    ("device_gb", "changed"),
    [(200, set()), (24, {"use_peft", "learning_rate"}), (16, {"use_peft", "load_in_4bit", "learning_rate"})],
)
def test_the_learning_changes_only_as_far_as_needed_and_the_file_is_the_planned_run(device_gb, changed, tmp_path):
    result = plan(SEVEN_B, device_gb, output_file=tmp_path / "plan.yaml")
    found, text = result.json, (tmp_path / "plan.yaml").read_text()
    assert found["fits"] and found["peak_gb"] <= found["usable_gb"] < device_gb
    assert learning_changes(result) == changed and result.codes() == ["learning-changed"] * bool(changed)
    assert "estimate" in text.splitlines()[0] and yaml.safe_load(text) == found["settings"]
    resolved = succeed("config", "--changed_only", config=tmp_path / "plan.yaml")
    assert resolved.json["settings"] == found["settings"] and resolved.codes() == []


def test_a_flag_is_kept_even_if_the_run_then_does_not_fit():
    result = plan(SEVEN_B, 16, use_peft=False, logprob_chunk_size=2048)
    assert not result.json["fits"] and result.json["peak_gb"] > 16 and result.codes() == ["memory-forecast"]
    assert "use_peft" not in result.json["settings"] and result.json["settings"]["logprob_chunk_size"] == 2048


def test_spare_memory_turns_checkpointing_off_and_the_step_keeps_its_size():
    found = plan(THREE_B, 400, recipe="rec").json["settings"]
    assert "gradient_checkpointing" not in found and found["prompts_per_step"] == 16
    tight = plan(THREE_B, 12, gradient_accumulation_steps=4, max_completion_length=4096, use_peft=True)
    found = tight.json["settings"]
    assert found["per_device_train_batch_size"] < 8 and found["prompts_per_step"] == 4


def test_several_gpus_shard_the_model_instead_of_changing_the_learning():
    result = plan(SEVEN_B, 48, nproc_per_node=8)
    assert result.json["fits"] and result.json["settings"]["engine"] == "fsdp" and not learning_changes(result)


def test_colocated_vllm_gets_a_share_that_fits_and_is_counted():
    found = plan(THREE_B, 80, **LONG).json
    share, memory = found["settings"]["vllm_gpu_memory_utilization"], found["memory"]
    assert found["fits"] and found["settings"]["use_vllm"]
    assert memory["sampling_peak_gb"] == pytest.approx(memory["resident_gb"] + 80 * share, abs=0.01)
    assert "use_vllm" not in plan(THREE_B, 80, use_peft=True).json["settings"]
    # Two copies of 16.6 GB.
    assert not plan(SEVEN_B, 24, rollout="vllm", use_peft=True, load_in_4bit=False).json["fits"]


def test_a_model_with_experts_is_never_planned_in_4_bits():
    name = "Qwen/Qwen3-VL-30B-A3B-Instruct"
    assert "load_in_4bit" not in plan(name, 24).json["settings"]
    refused = command("plan", model_name_or_path=name, device_memory_gb=24, use_peft=True, load_in_4bit=True)
    assert refused.error["code"] == "setting-unsupported"


@pytest.mark.parametrize(("recipe", "device_gb"), [("qlora-16gb", 16), ("lora-24gb", 24), ("full-80gb", 80)])
def test_a_recipe_for_one_gpu_is_its_own_plan(recipe, device_gb):
    found = succeed("plan", recipe=recipe, device_memory_gb=device_gb, rollout="builtin").json
    assert found["fits"] and found["choices"] == []


def test_any_other_model_needs_only_its_config(tmp_path):
    AutoConfig.for_model(**copy.deepcopy(PUBLISHED[THREE_B])).save_pretrained(tmp_path)
    assert plan(tmp_path, 24).json["memory"] == plan(THREE_B, 24).json["memory"]


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"device_memory_gb": None}, "bad-argument"),
        ({"device_memory_gb": "nan"}, "bad-argument"),
        ({"images_per_row": -1}, "bad-argument"),
        ({"output_file": __file__}, "bad-argument"),
        ({"model_name_or_path": None}, "setting-missing"),
        ({"model_name_or_path": "./absent"}, "model-unreadable"),
        ({"pack_max_length": 1000}, "settings-conflict"),
    ],
)
def test_bad_input_is_refused(values, code):
    result = command("plan", **{"model_name_or_path": THREE_B, "device_memory_gb": 24} | values)
    assert (result.status, result.error["code"]) == (2, code)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("Qwen2_VL", "Qwen/Qwen2-VL-2B-Instruct"),
        ("Qwen2_5_VL", THREE_B),
        ("Qwen3_VL", "Qwen/Qwen3-VL-4B-Instruct"),
        ("Qwen3-VL-8B-Instruct", "Qwen/Qwen3-VL-8B-Instruct"),
        ("Qwen3_5", "Qwen/Qwen3.5-0.8B"),
        ("Qwen3.5-35B-A3B", "Qwen/Qwen3.5-35B-A3B"),
    ],
)
def test_the_table_has_the_shapes_of_the_published_configs(folder, name, shared):
    configs = (
        AutoConfig.from_pretrained(shared / "models" / folder),
        AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name])),
    )
    published, ours = (ModelShape(family_for(config)) for config in configs)
    assert (ours.parts, ours.layers, ours.tower_layers) == (
        published.parts,
        published.layers,
        published.tower_layers,
    )


def test_train_and_check_print_the_same_estimate_and_train_only_warns(run, monkeypatch):
    monkeypatch.setattr(estimate, "host_memory_bytes", lambda: 10**8)
    checked, trained = succeed("check", **run), succeed("train", **run | {"max_steps": 1})
    first, second = (
        [f for f in one.json["findings"] if f["code"] == "memory-forecast"] for one in (checked, trained)
    )
    assert first and first == second and "Memory estimate: " in trained.stderr
    # The host memory of another machine is not known.
    assert "memory-forecast" not in succeed("check", **run, device_memory_gb=80).codes()


def test_check_says_when_vllm_would_be_faster_and_counts_its_share(run, tmp_path):
    folder = shutil.copytree(run["model_name_or_path"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    deep = {"num_hidden_layers": 36, "layer_types": ["full_attention"] * 36, "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": config["text_config"] | deep}))
    short = run | {"model_name_or_path": folder, "device_memory_gb": 80}
    long = short | {"max_completion_length": 8192}
    assert (
        "vllm-faster"
        not in succeed("check", **short).codes() + succeed("check", **long, rollout="builtin").codes()
    )
    (note,) = [
        finding for finding in succeed("check", **long).json["findings"] if finding["code"] == "vllm-faster"
    ]
    assert "--use_vllm --vllm_gpu_memory_utilization" in note["fix"]
    memory = succeed("check", **long, use_vllm=True, vllm_gpu_memory_utilization=0.8).json["memory"]
    assert (memory["vllm_gb"], memory["sampling_gb"]) == (64, 0) and memory["device_gb"] > 64
    on_servers = succeed("check", **long, vllm_server_urls="http://127.0.0.1:8000").json["memory"]
    assert on_servers["vllm_gb"] == on_servers["sampling_gb"] == 0


def test_sequences_are_split_only_if_that_keeps_the_learning_as_it_is():
    eight = {"nproc_per_node": 8, "prompts_per_step": 64}
    short, long = (
        plan(SEVEN_B, 80, **eight, max_completion_length=length, rollout="vllm") for length in (2048, 120_000)
    )
    assert "sequence_parallel_size" not in short.json["settings"]
    assert long.json["fits"] and long.json["settings"]["sequence_parallel_size"] in (2, 4)
    assert not learning_changes(long)


def test_a_large_moe_model_divides_its_experts():
    found = succeed("plan", recipe="qwen3.5-35b-mixed", device_memory_gb=80, nnodes=8).json
    assert found["fits"] and found["settings"]["expert_parallel_size"] == 8


def test_a_size_that_the_heads_do_not_allow_is_refused():
    values = {"engine": "fsdp", "nproc_per_node": 8, "sequence_parallel_size": 8}
    error = command("plan", model_name_or_path=SEVEN_B, device_memory_gb=80, **values).error
    assert error["fix"] == "The sizes that work: 1, 2, 4, 28."


def test_the_rounds_that_are_sampled_ahead_count_in_host_memory():
    served = {"vllm_server_urls": "http://127.0.0.1:8000", "prompts_per_step": 64}
    plain, ahead = (plan(THREE_B, 80, **served, max_staleness=lag).json for lag in (0, 2))
    assert ahead["settings"]["max_staleness"] == 2
    assert ahead["memory"]["pixels_gb"] == pytest.approx(2 * plain["memory"]["pixels_gb"], rel=0.01)
