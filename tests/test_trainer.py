"""Complete runs of `vlm-grpo train`, on tiny models."""

import json
from statistics import fmean

import pytest
import torch
import transformers as hf
from PIL import Image
from vlm_grpo.training.learner.learner import Learner

from tests.support.plain_forward import load_unmodified
from tests.support.rows import read_jsonl, read_rollout, row, write_jsonl
from tests.support.running import REWARDS, assert_same_weights, command, metrics_of, succeed, weights_of

FAMILIES = ["idefics3", "qwen2_5_vl"]


def moved(run):
    before, after = load_unmodified(run["model_name_or_path"]), load_unmodified(run["output_dir"])
    pairs = zip(before.named_parameters(), after.parameters(), strict=True)
    return {name: not torch.equal(old.float(), new.float()) for (name, old), new in pairs}


def test_a_run_leaves_the_documented_folder(run):
    result = succeed("train", **run)
    folder = run["output_dir"]
    assert result.json["step"] == 2 and "step 2/2" in result.stderr and "\x1b" not in result.stderr
    assert json.loads((folder / "run.json").read_text())["format_version"] == 1
    names = "step loss grad_norm reward reward_std rewards/spread kl completion_length time/step time/sample"
    assert all(set(names.split()) <= metrics.keys() for metrics in metrics_of(run))
    assert [metrics["step"] for metrics in metrics_of(run)] == [1, 2]
    groups = read_rollout(folder / "rollouts/step-000002.jsonl")
    assert fmean(c["score"]["total"] for g in groups for c in g["completions"]) == metrics_of(run)[1]["reward"]
    assert {c["policy_version"] for g in groups for c in g["completions"]} == {1}
    for saved in (folder, folder / "checkpoint-2"):
        hf.AutoProcessor.from_pretrained(saved)
        assert load_unmodified(saved).generation_config.top_k == 1


def test_the_saved_config_repeats_the_run(run, tmp_path):
    succeed("train", **run)
    succeed("train", config=run["output_dir"] / "config.yaml", output_dir=tmp_path / "again")
    assert_same_weights(tmp_path / "again", run["output_dir"])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_the_model_learns_a_task_that_needs_the_image(run, tiny, tmp_path, family):
    for answer, colour in enumerate(("red", "blue")):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{answer}.png")
    rows = write_jsonl(tmp_path / "colours.jsonl", [row("?", answer, image=f"{answer}.png") for answer in (0, 1)])
    run |= {"model_name_or_path": tiny(family), "data_file_paths": rows, "reward_funcs": f"{REWARDS}:parity"}
    run |= {"num_generations": 32, "max_completion_length": 1, "max_steps": 40, "learning_rate": 2e-3}
    result = succeed("train", **run, val_file_paths=rows, beta=0.01)
    rewards = [metrics["reward"] for metrics in metrics_of(run)]
    assert rewards[0] < 0.7 and fmean(rewards[-3:]) > 0.9  # ignoring the image gives 0.5
    assert result.json["validation"][-1]["reward"] == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("values", "should_move"),
    [
        ({}, lambda name: True),
        ({"freeze_vision_modules": True}, lambda name: not is_vision(name)),
        (
            {"use_peft": True, "gradient_checkpointing": True},
            lambda name: not is_vision(name) and name.endswith("proj.weight"),
        ),
    ],
    ids=["full", "frozen vision", "lora"],
)
def test_exactly_the_intended_weights_move(run, tiny, family, values, should_move):
    run |= {"model_name_or_path": tiny(family), "prompts_per_step": 6}
    succeed("train", **run, **values)
    changes = {name: changed for name, changed in moved(run).items() if not name.endswith("k_proj.bias")}
    assert changes == {name: should_move(name) for name in changes}


def is_vision(name):
    return any(part in name for part in ("visual", "vision_model", "connector"))


@pytest.mark.slow
def test_any_micro_batch_size_gives_the_same_run(run, tmp_path):
    def norms(size):
        succeed(
            "train", **run | {"output_dir": tmp_path / str(size), "max_steps": 3}, per_device_train_batch_size=size
        )
        rows = read_jsonl(tmp_path / str(size) / "metrics.jsonl")
        return [metrics[name] for metrics in rows for name in ("reward", "grad_norm")]

    unsplit = norms(8)
    assert norms(1) == pytest.approx(unsplit, rel=1e-4) and norms(3) == pytest.approx(unsplit, rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_starts_with_zero_kl_and_keeps_tiny_updates(run, tiny, family):
    run |= {"model_name_or_path": tiny(family), "learning_rate": 1e-6}
    succeed("train", **run, bf16=True, gradient_checkpointing=True)
    first = metrics_of(run)[0]
    assert first["kl"] == 0 and first["sampler_gap"] < 0.05 and first["weights_changed"] > 0.5
    assert load_unmodified(run["output_dir"]).dtype == torch.bfloat16


def test_each_rollout_serves_num_iterations_steps(run):
    succeed("train", **run | {"max_steps": None}, num_iterations=2, num_train_epochs=1)
    rows = metrics_of(run)
    assert len(rows) == 6 and rows[-1]["epoch"] == 1
    assert [metrics["time/sample"] > 0 for metrics in rows] == [True, False] * 3
    lines = [g["line"] for path in run["output_dir"].glob("rollouts/*.jsonl") for g in read_jsonl(path)]
    assert sorted(lines) == [1, 2, 3, 4, 5, 6]


def test_the_kl_is_zero_after_the_reference_is_synced_to_the_policy(run):
    succeed(
        "train", **run | {"max_steps": 3}, sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=1
    )
    assert [metrics["kl"] > 1e-9 for metrics in metrics_of(run)] == [False, True, False]


def poison(monkeypatch, steps):
    apply, calls = Learner.apply_gradients, iter(range(1, 100))

    def apply_poisoned(self, rate):
        if next(calls) in steps:
            self.optimizer.masters["model.language_model.norm.weight"].grad[0] = torch.nan
        return apply(self, rate)

    monkeypatch.setattr(Learner, "apply_gradients", apply_poisoned)


def test_a_non_finite_gradient_skips_its_update(run, monkeypatch):
    poison(monkeypatch, {1, 2, 4})
    result = succeed("train", **run | {"max_steps": 5})
    assert [metrics["update_skipped"] for metrics in metrics_of(run)] == [1, 1, 0, 1, 0]
    assert metrics_of(run)[0]["grad_norm"] is None and "update-skipped" in result.codes("warning")
    assert all(weight.isfinite().all() for weight in weights_of(run["output_dir"]).values())


def test_consecutive_non_finite_gradients_stop_the_run_with_the_cause(run, monkeypatch):
    poison(monkeypatch, {3, 4, 5})
    result = command("train", **run | {"max_steps": 9}, save_steps=1, save_total_limit=1)
    assert (result.status, result.error["code"]) == (1, "non-finite")
    assert "since step 3" in result.error["message"] and "norm.weight" in result.error["message"]
    assert [path.name for path in run["output_dir"].glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_run_with_nothing_to_learn_says_so(run):
    result = succeed("train", **run | {"reward_funcs": f"{REWARDS}:constant", "max_steps": 10}, beta=0)
    assert "no-signal" in result.codes("warning") and not any(moved(run).values())


def test_held_out_rows_are_scored_and_not_trained_on(run):
    succeed("train", **run | {"max_steps": 4}, val_split_ratio=0.34, eval_steps=2)
    folder = run["output_dir"]
    assert [(m["step"], m["rows"]) for m in read_jsonl(folder / "validation.jsonl")] == [(0, 2), (2, 2), (4, 2)]
    held_out = {group["line"] for group in read_jsonl(folder / "validation/step-000004.jsonl")}
    trained = {group["line"] for path in folder.glob("rollouts/*.jsonl") for group in read_jsonl(path)}
    assert trained == {1, 2, 3, 4, 5, 6} - held_out


def test_control_characters_in_logged_replies_are_escaped(run):
    result = succeed(
        "train", **run | {"max_completion_length": 40}, log_completions=True, min_completion_length=40
    )
    assert "\\x" in result.stderr and not any(ord(c) < 32 and c != "\n" for c in result.stderr)


@pytest.mark.slow
def test_the_real_smolvlm_takes_a_step(run, tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{colour}.png")
    question = "What colour is the picture? Answer with one word."
    rows = write_jsonl(tmp_path / "rows.jsonl", [row(question, c, image=f"{c}.png") for c in ("red", "blue")])
    run |= {"model_name_or_path": "HuggingFaceTB/SmolVLM-256M-Instruct", "data_file_paths": rows, "max_steps": 1}
    run |= {"reward_funcs": ["accuracy", f"{REWARDS}:spread"], "learning_rate": 1e-6, "temperature": 1.5}
    values = {
        "processor_kwargs": {"do_image_splitting": False},
        "freeze_vision_modules": True,
        "save_strategy": "no",
    }
    result = succeed("train", **run, **values, val_file_paths=rows, reward_method="all_match")
    (metrics,) = metrics_of(run)
    assert result.json["validation"][0]["rewards/accuracy"] == 1
    assert metrics["sampler_gap"] < 1e-4 and metrics["grad_norm"] > 0
    assert load_unmodified(run["output_dir"]).config.model_type == "idefics3"
