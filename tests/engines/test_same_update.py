"""Under each engine, several ranks must make the same update as one process."""

import json

import pytest
import torch

from tests.support.engines import ENGINES, assert_same_run
from tests.support.rows import read_jsonl, read_rollout
from tests.support.running import REWARDS, exhaustive, weights_of

pytestmark = pytest.mark.slow


@pytest.fixture
def assert_same_update(ranks, job, alone, tmp_path):
    def check(engine, changes=None, **own):
        result = ranks.succeed("train", **job | (changes or {}) | ENGINES[engine] | own, output_dir=tmp_path)
        assert f"Engine: {engine.partition('_')[0]} on {own.get('ranks', 2)} ranks" in result.stderr
        assert_same_run(tmp_path, alone(**changes or {}))
        return result

    return check


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_equal_one_process_on_rows_of_text_and_images(assert_same_update, engine, alone, tmp_path):
    assert_same_update(engine)
    assert all(step["grad_norm"] > 0 < step["weights_changed"] for step in read_jsonl(tmp_path / "metrics.jsonl"))
    ours, theirs = (read_rollout(folder / "rollouts/step-000001.jsonl") for folder in (tmp_path, alone()))
    assert [(g["row"], g["prompt_digest"]) for g in ours] == [(g["row"], g["prompt_digest"]) for g in theirs]


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3", "zero3_offload"])
def test_lora_with_frozen_vision_and_checkpointing(assert_same_update, engine, tiny):
    changes = {"use_peft": True, "freeze_vision_modules": True, "gradient_checkpointing": True}
    assert_same_update(engine, changes | {"model_name_or_path": tiny("qwen3_vl"), "max_steps": 2})


def test_qlora(assert_same_update):
    assert_same_update("ddp", {"use_peft": True, "load_in_4bit": True, "max_steps": 2})


@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
def test_a_rank_or_an_entire_step_without_any_advantage(assert_same_update, engine, tmp_path):
    changes = {"reward_funcs": f"{REWARDS}:only_two_images", "beta": 0, "prompts_per_step": 2, "shuffle": False}
    assert_same_update(engine, changes | {"per_device_train_batch_size": 1})
    assert [step["grad_norm"] > 0 for step in read_jsonl(tmp_path / "metrics.jsonl")] == [False, True, False]


@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
def test_sampling_on_the_shards_with_replies_of_unequal_length(assert_same_update, engine, tiny):
    changes = {"model_name_or_path": tiny("qwen3_vl_moe"), "routing_replay": True, "fp32_lm_head": True}
    result = assert_same_update(engine, changes | {"max_steps": 2}, ds3_gather_for_generation=False)
    assert "slow-generation" in result.codes("warning")


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_only_vision_trains(assert_same_update, engine, tiny):
    assert_same_update(
        engine, {"model_name_or_path": tiny("idefics3"), "freeze_language_model": True, "max_steps": 2}
    )


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_a_prompt_is_shared_through_recurrent_layers(assert_same_update, engine, tiny):
    changes = {"model_name_or_path": tiny("qwen3_5"), "gradient_checkpointing": True, "max_steps": 2}
    assert_same_update(engine, changes, ds3_gather_for_generation=engine == "zero3")


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_the_plain_path_of_a_model_with_recurrent_layers(assert_same_update, engine, tiny):
    assert_same_update(engine, {"model_name_or_path": tiny("qwen3_5"), "share_prompt": False, "max_steps": 2})


@pytest.mark.parametrize("engine", ["zero3", *exhaustive("fsdp", "zero2", "ddp")])
def test_images_that_share_vision_passes_on_ranks_with_unequal_work(assert_same_update, engine):
    result = assert_same_update(engine, fault=["vision_batches_on_the_cpu", 1000])
    assert all(f"A shared vision pass, gradients: {one}" in result.stderr for one in (False, True))


def test_one_group_is_split_over_three_ranks(assert_same_update):
    assert_same_update("zero3", {"prompts_per_step": 1, "max_steps": 2}, ranks=3)


def test_deepspeed_uses_all_ranks_whatever_fsdp_size_says(assert_same_update):
    assert_same_update("zero2", {"max_steps": 2}, ranks=3, fsdp_size=2)


def test_hybrid_sharding_with_offload(assert_same_update):
    own = {"fsdp_size": 2, "fsdp_cpu_offload": True, "fsdp_full_shard": False, "offload_optimizer": True}
    assert_same_update("fsdp", {"max_steps": 2}, ranks=4, **own)


@pytest.mark.parametrize("engine", ["fsdp", "zero3_offload"])
def test_one_process_uses_an_engine_for_its_offloading(assert_same_update, engine):
    assert_same_update(engine, {"max_steps": 2}, ranks=1, fsdp_cpu_offload=engine == "fsdp")


def test_several_updates_filtering_a_moving_reference_and_validation(ranks, job, alone, mixed, tmp_path):
    changes = {"prompts_per_step": 4, "prompts_per_update": 2, "online_filtering": True, "adv_estimator": "remax"}
    changes |= {"sync_ref_model": True, "ref_model_sync_steps": 1, "val_file_paths": mixed, "max_steps": 2}
    ranks.succeed("train", **job | changes, engine="fsdp", output_dir=tmp_path)
    assert_same_run(tmp_path, alone(**changes))
    assert read_jsonl(tmp_path / "validation.jsonl") == read_jsonl(alone(**changes) / "validation.jsonl")


@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
def test_a_nan_on_one_rank_skips_the_update_on_all(ranks, job, engine, tmp_path):
    values = job | ENGINES[engine] | {"output_dir": tmp_path, "max_steps": 2}
    result = ranks.succeed("train", **values, fault=["nan_loss", 1, 1])
    assert "update-skipped" in result.codes("warning")
    assert [step["update_skipped"] for step in read_jsonl(tmp_path / "metrics.jsonl")] == [1, 0]
    assert all(weight.isfinite().all() for weight in weights_of(tmp_path).values())


def test_a_users_deepspeed_file_with_auto_values(assert_same_update, tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "ds.json"
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto", "sub_group_size": 5e3}
    zero |= {"stage3_param_persistence_threshold": 0, "offload_param": {"device": "none", "pin_memory": True}}
    automatic = dict.fromkeys(("gradient_clipping", "train_batch_size", "gradient_accumulation_steps"), "auto")
    precision = {"fp16": {"enabled": "auto", "loss_scale": 0}, "bf16": {"enabled": "auto"}}
    file.write_text(json.dumps({"zero_optimization": zero, **automatic, **precision}))
    assert_same_update("zero3", {"max_steps": 2}, deepspeed=file)


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_weights_stored_in_bf16_train_in_fp32(assert_same_update, engine, tiny, tmp_path_factory):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder = tmp_path_factory.getbasetemp() / "stored-in-bf16"
    AutoModelForImageTextToText.from_pretrained(tiny("qwen2_5_vl"), dtype=torch.bfloat16).save_pretrained(folder)
    AutoProcessor.from_pretrained(tiny("qwen2_5_vl")).save_pretrained(folder)
    assert_same_update(engine, {"model_name_or_path": folder, "max_steps": 1})


def test_episodes_with_new_images_move_between_ranks(assert_same_update, tiny):
    maze = {"env": "maze", "data_file_paths": None, "question_template": None, "max_turns": 3}
    assert_same_update("fsdp", maze | {"model_name_or_path": tiny("qwen3_vl"), "max_steps": 2})
