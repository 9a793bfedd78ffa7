"""Sequence and expert parallelism, alone and together, must make the same update as one process."""

import pytest
import torch
from transformers import AutoConfig

from tests.engines.test_checkpoints import rewound
from tests.support.engines import assert_same_run
from tests.support.exports import logits
from tests.support.rows import read_jsonl, video, write_jsonl
from tests.support.running import REWARDS, command, exhaustive, optimizer_state_of, succeed, weights_of

slow = pytest.mark.slow
LORA = {"use_peft": True, "lora_target_modules": "all-linear", "gradient_checkpointing": True}


@pytest.fixture
def assert_same_update(ranks, job, alone, tiny, tmp_path):
    """The job's rows have no image, one image and two images."""

    def check(family, count, sequence=1, experts=1, own=None, **changes):
        changes = {"model_name_or_path": tiny(family), "max_steps": 2} | changes
        sizes = {"engine": "fsdp", "sequence_parallel_size": sequence, "expert_parallel_size": experts}
        result = ranks.succeed(
            "train", **job | changes | sizes | (own or {}), ranks=count, output_dir=tmp_path / "run"
        )
        for kind, size in (("sequence", sequence), ("expert", experts)):
            assert (f"{kind} parallel size {size}" in result.stderr) == (size > 1)
        assert_same_run(tmp_path / "run", alone(**changes))
        return result

    return check


@slow
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 2, 1),
        (2, 1, 2),
        (2, 2, 2),
        (4, 4, 1),
        (4, 1, 4),
        (4, 2, 2),
        *exhaustive((4, 2, 1), (4, 1, 2), (4, 4, 4)),
    ],
)
def test_a_moe_model_with_deepstack_and_routing_replay(assert_same_update, sizes):
    """`sizes` are the ranks, the sequence parallel size and the expert parallel size."""
    assert_same_update("qwen3_vl_moe", *sizes, routing_replay=True)


@slow
@pytest.mark.parametrize(
    "family",
    [
        *("qwen2_5_vl", "gemma4", "idefics3"),
        *exhaustive("qwen2_vl", "glm4v", "internvl", "gemma3", "llava_onevision", "smolvlm"),
    ],
)
def test_other_families_split_their_sequences(assert_same_update, family):
    assert_same_update(family, 2, sequence=2, max_steps=1)


@slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", *exhaustive("glm4v_moe")])
def test_other_moe_families_with_checkpointing(assert_same_update, family):
    assert_same_update(family, 2, 2, 2, gradient_checkpointing=True)


@slow
def test_a_text_model(assert_same_update, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "?" * n, "answer": "x"} for n in range(1, 5)])
    assert_same_update("qwen3_moe", 2, 2, 2, data_file_paths=rows, max_steps=1)


@slow
def test_lora_with_a_sequence_level_loss_over_several_updates(assert_same_update):
    losses = {"loss_type": "gspo", "loss_avg_mode": "seq", "ppo_epochs": 2, "entropy_coef": 0.01}
    assert_same_update("qwen3_vl_moe", 2, 2, 2, **LORA, **losses, rollout_is_threshold=[2, 0.5])


@slow
def test_videos_and_a_teacher(assert_same_update, tiny, tmp_path):
    video(tmp_path / "clip.mp4", 4)
    rows = [{"prompt": "<video>" + "?" * n, "videos": ["clip.mp4"], "answer": "x"} for n in range(1, 4)]
    changes = {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows), "teacher_model": tiny("qwen3_vl", 1)}
    assert_same_update("qwen3_vl_moe", 2, 2, 2, **changes, max_steps=1)


@slow
def test_episodes_with_new_images(assert_same_update):
    maze = {"env": "maze", "data_file_paths": None, "question_template": None, "max_turns": 3}
    assert_same_update("qwen3_vl", 2, sequence=2, **maze)


@slow
def test_a_team_without_work_hybrid_sharding_and_sampling_on_shards(assert_same_update):
    changes = {"reward_funcs": f"{REWARDS}:only_two_images", "beta": 0, "prompts_per_step": 2, "shuffle": False}
    own = {"fsdp_size": 2, "ds3_gather_for_generation": False}
    assert_same_update("qwen3_vl_moe", 4, 2, 2, own, **changes)


@slow
def test_the_images_of_one_row_are_divided_among_the_ranks(assert_same_update, mixed, tmp_path):
    """With one prompt per step, in the order of the file, the third step has the row with two images."""
    changes = {"prompts_per_step": 1, "shuffle": False, "max_steps": 3}
    log = tmp_path / "images.jsonl"
    assert_same_update("qwen3_vl", 2, sequence=2, own={"fault": ["log_vision_gradients", str(log)]}, **changes)
    by_rank = [[line["keys"] for line in read_jsonl(log) if line["rank"] == rank] for rank in range(2)]
    first, second = max(zip(*by_rank, strict=True), key=lambda shares: sum(map(len, shares)))
    assert len(first) == len(second) == 1 and first != second


@slow
def test_a_checkpoint_resumes_at_other_sizes_and_exports(ranks, job, alone, tiny, tmp_path):
    changes = {"model_name_or_path": tiny("qwen3_vl_moe"), "save_steps": 1, "max_steps": 4}
    changes |= {"sync_ref_model": True, "ref_model_sync_steps": 1}
    expected = alone(**changes)
    folder = rewound(expected, tmp_path / "run", 1)
    for step, count, experts in ((2, 4, 2), (3, 2, 2)):
        values = job | changes | {"max_steps": step, "engine": "fsdp", "expert_parallel_size": experts}
        ranks.succeed("train", **values, ranks=count, output_dir=folder, resume_from_checkpoint=True)
    states = (optimizer_state_of(one / "checkpoint-3") for one in (folder, expected))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-6)
    succeed("checkpoint", "export", folder / "checkpoint-3", output_dir=tmp_path / "export")
    torch.testing.assert_close(
        weights_of(tmp_path / "export"), weights_of(expected / "checkpoint-3"), rtol=0, atol=1e-5
    )
    torch.testing.assert_close(logits(tmp_path / "export"), logits(expected / "checkpoint-3"), rtol=0, atol=1e-4)
    succeed("train", **job | changes, output_dir=folder, resume_from_checkpoint=True)
    assert_same_run(folder, expected)


@slow
@pytest.mark.parametrize("fault", ["transposed", "reordered"])
@pytest.mark.parametrize("bf16", [False, True])
def test_an_expert_that_was_loaded_wrongly_stops_the_run(ranks, job, tiny, tmp_path, fault, bf16):
    values = job | {"model_name_or_path": tiny("qwen3_vl_moe"), "engine": "fsdp", "expert_parallel_size": 2}
    result = ranks.command("train", **values, bf16=bf16, output_dir=tmp_path, fault=["wrong_experts", 1, fault])
    assert (result.statuses, result.error["code"]) == ([1, 1], "experts-differ")


@slow
def test_a_signal_to_one_rank_of_a_team_saves_the_run(ranks, job, tmp_path):
    values = job | {"engine": "fsdp", "sequence_parallel_size": 2, "output_dir": tmp_path}
    result = ranks.command("train", **values, fault=["in_pass", 1, "terminate", 2])
    assert result.statuses == [143, 143] and (tmp_path / "checkpoint-1/checkpoint.json").exists()


@slow
def test_check_rehearses_with_both(ranks, job, tiny):
    sizes = {"engine": "fsdp", "sequence_parallel_size": 2, "expert_parallel_size": 2}
    result = ranks.succeed("check", "--rehearse", **job | sizes | {"model_name_or_path": tiny("qwen3_vl_moe")})
    assert result.json["rehearsal"]["sampler_gap"] < 1e-4


@pytest.mark.parametrize("name", ["train", "check"])
@pytest.mark.parametrize(
    ("family", "setting", "working"),
    [
        ("qwen2_5_vl", {"sequence_parallel_size": 3}, "1, 2, 4."),
        ("qwen3_5", {"sequence_parallel_size": 4}, "1, 2."),
        ("llava", {"sequence_parallel_size": 2}, "1."),
        ("qwen3_vl_moe", {"expert_parallel_size": 8}, "1, 2, 4."),
        ("qwen3_vl", {"expert_parallel_size": 2}, "1."),
    ],
)
def test_a_size_that_the_model_does_not_allow_is_refused(run, tiny, name, family, setting, working):
    error = command(name, **run | {"model_name_or_path": tiny(family)} | setting, engine="fsdp").error
    assert (error["code"], error["fix"]) == ("setting-unsupported", f"The sizes that work: {working}")


@pytest.mark.parametrize(
    "settings",
    [
        {"sequence_parallel_size": 2},
        {"expert_parallel_size": 2, "engine": "fsdp", "deepspeed": "zero3"},
        {"sequence_parallel_size": 2, "engine": "fsdp", "share_prompt": False},
        {"max_staleness": 1, "use_vllm": True},
        {"max_staleness": 1, "vllm_server_urls": "http://127.0.0.1:8000", "num_iterations": 2},
    ],
)
def test_a_feature_without_what_it_needs_is_refused(settings):
    assert command("config", **settings).error["code"] == "settings-conflict"


def test_too_few_ranks_lower_the_size_with_a_warning(run):
    result = succeed("train", **run | {"max_steps": 1}, engine="fsdp", sequence_parallel_size=2)
    assert "setting-no-effect" in result.codes("warning") and "does not divide 1 rank" in result.stderr


def test_a_lowered_size_that_the_heads_do_not_allow_is_refused(tiny, tmp_path):
    """The heads are Qwen2-VL-2B's. They allow a size of 6, which three ranks lower to 3."""
    config = AutoConfig.from_pretrained(tiny("qwen3_vl"))
    config.text_config.update({"num_attention_heads": 12, "num_key_value_heads": 2})
    config.save_pretrained(tmp_path)
    values = {"model_name_or_path": tmp_path, "device_memory_gb": 24, "engine": "fsdp", "prompts_per_step": 6}
    error = command("plan", **values, sequence_parallel_size=6, nproc_per_node=3).error
    assert (error["code"], error["fix"]) == ("setting-unsupported", "The sizes that work: 1, 2, 4, 6, 12.")
