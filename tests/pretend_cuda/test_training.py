"""The real `train`, in bf16, on the pretend device."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig
from vlm_grpo.models.families.registry import family_for

from tests.pretend_cuda import on_pretend_cuda
from tests.pretend_cuda.checks import BF16_GAP, assert_shared_prompts, assert_trained_in_bf16
from tests.support.episodes import GAMES
from tests.support.rows import picture, row, video, write_jsonl
from tests.support.running import ROOT, assert_same_weights, exhaustive, flags, metrics_of, weights_of
from tests.support.tiny_models import BUILDERS, TEXT_ONLY

QUICK_FAMILY = "qwen2_5_vl"
# These tiny models have two to three times the rounding error of the others. In fp32, their limit is 1e-5.
WIDER_GAPS = {"gemma4": 0.03, "gemma4_unified": 0.03}


def train(run, gap=BF16_GAP):
    result = on_pretend_cuda("train", **run)
    assert_trained_in_bf16(result, run["output_dir"], gap)
    return result


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name == QUICK_FAMILY else pytest.mark.slow) for name in BUILDERS]
)
def test_each_family_trains(run, tiny, family, tmp_path):
    """One step takes a row of text and a row of two images, unless the model reads only text."""
    rows = [row("Only text?"), row("Some more text, then?")]
    if family not in TEXT_ONLY:
        images = [picture(tmp_path / "a.png").name, picture(tmp_path / "b.png", 1, (56, 112)).name]
        rows[1] = row("<image><image>Two?", image=images)
    run |= {"model_name_or_path": tiny(family), "data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows)}
    result = train(run | {"max_steps": 1, "max_completion_length": 4}, WIDER_GAPS.get(family, BF16_GAP))
    wider = [name for name, weight in weights_of(run["output_dir"]).items() if weight.dtype != torch.bfloat16]
    assert all(family == "glm4v_moe" and ".mlp.gate." in name for name in wider), wider  # its router is in fp32
    if family_for(AutoConfig.from_pretrained(tiny(family))).prompt_sharing_obstacle is None:
        assert_shared_prompts(result.device)
    else:
        assert "plain-path" in result.codes("note") and result.device.counts["captures"] == 0


@pytest.mark.slow
def test_lora_with_checkpointing_and_validation(run, mixed):
    run |= {"use_peft": True, "gradient_checkpointing": True, "val_file_paths": mixed, "val_max_rows": 2}
    result = train(run)
    assert_shared_prompts(result.device)
    assert result.json["validation"] and metrics_of(run)[1]["kl"] > 0


@pytest.mark.slow
def test_a_cold_start_and_then_distillation_with_the_entropy_options(run, tmp_path):
    teacher = tmp_path / "teacher"
    on_pretend_cuda("cold-start", **run | {"output_dir": teacher, "max_steps": 1}, reply_template="{Answer}")
    train(run | {"teacher_model": teacher, "entropy_coef": 0.1, "top_entropy_quantile": 0.5, "max_steps": 1})
    assert metrics_of(run)[0]["teacher_kl"] != 0


@pytest.mark.slow
def test_episodes_with_new_images(run, tiny):
    run |= {"model_name_or_path": tiny("qwen3_vl"), "env": f"{GAMES}:Gallery", "max_turns": 3, "max_steps": 1}
    result = train(run | {"data_file_paths": None, "question_template": None})
    assert_shared_prompts(result.device)
    assert metrics_of(run)[0]["episode/turns"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", *exhaustive("qwen2_vl", "qwen3_vl")])
def test_video(run, tiny, family, tmp_path):
    video(tmp_path / "clip.mp4", 16)
    picture(tmp_path / "a.png")
    rows = [
        {"prompt": "<video>What happens?", "videos": ["clip.mp4"], "answer": "x"},
        {"prompt": "Is <video> like <image>?", "videos": ["clip.mp4"], "images": ["a.png"], "answer": "x"},
    ]
    run |= {"model_name_or_path": tiny(family), "data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows)}
    assert_shared_prompts(train(run | {"max_steps": 1}).device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{}, *exhaustive({"offload_optimizer": True}, {"optim": "adamw_bf16"})], ids=json.dumps
)
def test_a_resumed_run_ends_with_the_same_weights(run, changes, tmp_path):
    run |= {"lr_scheduler_type": "constant", "save_steps": 1, **changes}
    train(run)
    resumed = run | {"output_dir": tmp_path / "resumed"}
    result = train(resumed | {"resume_from_checkpoint": run["output_dir"] / "checkpoint-1"})
    assert "Resuming from" in result.stderr
    assert_shared_prompts(result.device)
    assert_same_weights(resumed["output_dir"], run["output_dir"])


@pytest.mark.slow
def test_graphs_sample_the_same_tokens_as_decoding_step_by_step(run, tmp_path):
    """The replies are longer than one multi-step decode, and some end early."""
    run |= {"max_steps": 1, "min_completion_length": 16, "max_completion_length": 24, "beta": 0}
    stepwise = run | {"output_dir": tmp_path / "stepwise", "replay_decoding": False}
    assert train(run).device.counts["replays"] > 16
    assert train(stepwise).device.counts["captures"] == 0
    assert_same_weights(run["output_dir"], stepwise["output_dir"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"share_prompt": False, "offload_optimizer": True},
        *exhaustive({"fp32_lm_head": True}, {"freeze_vision_modules": True, "top_p": 0.99, "top_k": 200}),
    ],
    ids=json.dumps,
)
def test_other_settings(run, changes):
    result = train(run | changes)
    assert (result.device.counts["captures"] > 0) == changes.get("share_prompt", True)


@pytest.mark.slow
@pytest.mark.parametrize("family", [QUICK_FAMILY, *WIDER_GAPS])
def test_in_fp32_graphs_run_without_the_variable_length_kernel(run, tiny, family):
    run |= {"model_name_or_path": tiny(family)}
    result = on_pretend_cuda("train", **run | {"max_steps": 1}, bf16=False)
    assert result.status == 0 and "on cuda:0 in float32" in result.stderr
    assert result.device.counts["replays"] > 0 == result.device.counts["varlen_forward"]
    assert metrics_of(run)[0]["sampler_gap"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"engine": "ddp"},
        {"engine": "fsdp"},
        *exhaustive(
            {"engine": "fsdp", "use_peft": True, "gradient_checkpointing": True},
            {"engine": "fsdp", "fsdp_cpu_offload": True},
            {"engine": "fsdp", "fp32_lm_head": True, "offload_optimizer": True, "logprob_chunk_size": 5},
        ),
    ],
    ids=json.dumps,
)
def test_two_ranks(ranks, run, changes):
    result = ranks.succeed("train", **run | changes, pretend_cuda=True)
    assert_trained_in_bf16(result, run["output_dir"])
    assert f"Engine: {changes['engine']} on 2 ranks" in result.stderr and len(result.devices) == 2
    for device in result.devices:
        assert_shared_prompts(device)
        assert device.counts["device_collectives"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [(2, 2, 1), (2, 1, 2), (4, 2, 2), *exhaustive((2, 2, 2), (4, 4, 1), (4, 1, 4), (4, 4, 4))], ids=str
)
def test_sequence_and_expert_parallelism(ranks, run, tiny, sizes):
    count, sequence, experts = sizes
    run |= {"model_name_or_path": tiny("qwen3_vl_moe"), "engine": "fsdp", "gradient_checkpointing": True}
    run |= {"sequence_parallel_size": sequence, "expert_parallel_size": experts, "routing_replay": True}
    result = ranks.succeed("train", **run, ranks=count, pretend_cuda=True)
    assert_trained_in_bf16(result, run["output_dir"])
    assert len(result.devices) == count and all(one.counts["varlen_forward"] > 0 for one in result.devices)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_from_a_shell(run):
    arguments = flags(**run | {"use_cpu": None, "max_steps": 1})
    command = [sys.executable, "-m", "tests.pretend_cuda", "train", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "on cuda:0 in bfloat16" in done.stderr and "violations 0" in done.stderr
