import pytest
import torch
from PIL import Image
from vlm_grpo.config.components import SamplerConfig, SamplingConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.distributed.world import World
from vlm_grpo.generation.choice import opened_samplers
from vlm_grpo.generation.vllm.colocated import ColocatedVllm
from vlm_grpo.models.group import completions_of
from vlm_grpo.training.model_setup import open_model

from tests.support.episodes import GAMES, images_of, play, whole_sequence_logprobs
from tests.support.plain_forward import load_unmodified
from tests.support.rows import read_jsonl, row, write_jsonl
from tests.support.running import Parts, command, metrics_of, succeed, weights_of

LORA = {"use_peft": True, "lora_r": 4, "learning_rate": 1e-2}


@pytest.fixture
def run(run):
    return run | {"rollout": "vllm"}


def test_two_sharded_ranks_share_one_vllm_instance_over_uneven_episodes(run, train_on_two_ranks, assert_no_gap):
    """This test comes first, so that its ranks are forked before this process has started vLLM."""
    run |= {"env": f"{GAMES}:Gallery", "max_turns": 3, "prompts_per_step": 3, "vllm_tensor_parallel_size": 2}
    # One rank fails in the third step, but keeps serving the other rank until its episodes end.
    # Both ranks then save, and exit with the status of the failure.
    train_on_two_ranks(run, fault=["in_episodes", 1, "refuse_row", 3], status=2)
    assert_no_gap(run, steps=2)
    assert (run["output_dir"] / "checkpoint-2/checkpoint.json").exists()


def test_experts_that_are_divided_among_the_ranks_reach_vllm(run, tiny, train_on_two_ranks, assert_no_gap):
    """Like the test above, this forks its ranks."""
    sizes = {"expert_parallel_size": 2, "sequence_parallel_size": 2}
    train_on_two_ranks(run | sizes | {"model_name_or_path": tiny("qwen3_vl_moe"), "max_steps": 2})
    assert_no_gap(run, steps=2)


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
@torch.no_grad()
def test_episodes_with_new_images_equal_one_pass_of_an_unmodified_model(tiny, family):
    parts = Parts(tiny(family), "generated@2", env=f"{GAMES}:Gallery", max_turns=3, rollout="vllm", beta=0)
    settings, console = parts.settings, Console()
    around = (parts.encoder, parts.learner.engine, World(), StopRequest(), console)
    with (
        opened_samplers(SamplerConfig.of(settings), open_model(settings)[0], *around) as samplers,
        samplers.ready(0),
    ):
        groups = play(parts, samplers.make(SamplingConfig.of(settings)))

    assert any(
        len(c.episode.replies) == 3 and any(images_of(seen.messages) for seen in c.observations)
        for c in completions_of(groups)
    )
    model, learned = load_unmodified(tiny(family)), iter(parts.learner.logprobs(parts.policy, groups))
    for group in groups:
        for completion in group.completions:
            expected = whole_sequence_logprobs(model, parts.encoder.processor, group, completion).tolist()
            assert next(learned) == pytest.approx(expected, abs=1e-4)
            assert completion.sampler_logprobs == pytest.approx(expected, abs=1e-4)


def test_a_run_trains_validates_and_resumes_on_the_learners_weights(run, assert_no_gap):
    run |= {"val_file_paths": run["data_file_paths"], "max_pixels": 64 * 64, "lr_scheduler_type": "constant"}
    succeed("train", **run | {"max_steps": 2, "rollout": "builtin"})
    result = succeed(
        "train",
        **run | {"max_steps": 5, "rollout": None, "use_vllm": True, "eval_steps": 3},
        resume_from_checkpoint=True,
    )

    assert "Starting vLLM" in result.stderr
    assert_no_gap(run, steps=5)
    before, after = weights_of(run["model_name_or_path"]), weights_of(run["output_dir"])
    assert all((before[name] != after[name]).any() for name in before if "visual.blocks.0.mlp" in name)
    assert [line["step"] for line in read_jsonl(run["output_dir"] / "validation.jsonl")][-2:] == [3, 5]


def test_lora_is_merged_with_its_vision_adapters(run, assert_no_gap):
    run |= LORA | {"lora_target_modules": ["q_proj", "qkv", "linear_fc1"], "vllm_enable_sleep_mode": False}
    succeed("train", **run)
    assert_no_gap(run)


def test_qlora_sends_the_rounded_weights(run, assert_no_gap):
    succeed("train", **run | LORA, load_in_4bit=True, vllm_enable_sleep_mode=False)
    assert_no_gap(run)


@pytest.mark.parametrize("settings", [{}, LORA | {"lora_target_modules": "q_proj"}], ids=["copied", "fused"])
def test_a_sync_that_restores_the_first_weights_stops_the_run(run, monkeypatch, settings):
    load, first = ColocatedVllm._load, []

    def load_the_first(backend, stream):
        first[:] = first or list(stream)
        load(backend, iter(first))

    monkeypatch.setattr(ColocatedVllm, "_load", load_the_first)
    result = command("train", **run | settings)

    assert (result.status, result.error["code"]) == (1, "stale-weights")
    assert ("q_proj.weight was sent with new values" if settings else "checksums differ") in result.error[
        "message"
    ]
    assert len(metrics_of(run)) == 1


def test_a_prefix_cache_that_is_not_reset_raises_a_warning(run, monkeypatch):
    monkeypatch.setattr("vllm.LLM.reset_prefix_cache", lambda *_, **__: True)
    # Sleep mode would also reset the cache. The blocks are small, because only complete blocks are cached.
    result = succeed("train", **run, vllm_enable_sleep_mode=False, vllm_engine_kwargs={"block_size": 32})

    first, *later = (line["sampler_gap"] for line in metrics_of(run))
    assert first < 1e-4 and min(later) > 1e-3
    assert "sampler-gap" in result.codes("warning")


def test_the_real_smolvlm_takes_two_steps(run, tmp_path, assert_no_gap):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("What colour is it?", "red", image="red.png")])
    run |= {"model_name_or_path": "HuggingFaceTB/SmolVLM-256M-Instruct", "data_file_paths": rows, "max_steps": 2}
    run |= {"prompts_per_step": 1, "max_completion_length": 4, "temperature": 1.5, "learning_rate": 1e-5}
    small = {"processor_kwargs": {"do_image_splitting": False}, "freeze_vision_modules": True}
    succeed("train", **run, **small, save_strategy="no")
    assert_no_gap(run, steps=2)
