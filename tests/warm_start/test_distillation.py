import shutil
from itertools import compress

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor
from vlm_grpo.tools.diagnostics.sources import read_history

from tests.support.episodes import GAMES
from tests.support.plain_forward import load_unmodified, plain_logprobs
from tests.support.rows import read_rollout, row, write_jsonl
from tests.support.running import Parts, command, metrics_of, succeed


@pytest.fixture
def distil(run, tiny):
    values = {"teacher_model": tiny("qwen2_5_vl", 1), "reward_funcs": "none", "num_generations": 1, "beta": 0}
    return run | values | {"max_steps": 1, "prompts_per_step": 6}


def groups_of(run):
    return read_rollout(run["output_dir"] / "rollouts/step-000001.jsonl")


def with_smaller_images(model, folder):
    processor = AutoProcessor.from_pretrained(model)
    processor.image_processor.size = {"shortest_edge": 28 * 28, "longest_edge": 28 * 28}
    processor.save_pretrained(shutil.copytree(model, folder))
    return folder


def test_the_gradient_is_that_of_the_reverse_kl_to_a_teacher_with_its_own_images(distil, tmp_path):
    distil["teacher_model"] = with_smaller_images(distil["teacher_model"], tmp_path / "teacher")
    assert succeed("train", **distil, teacher_kl_coef=0.5).codes("warning") == []
    student, teacher = (
        (load_unmodified(distil[name]), AutoProcessor.from_pretrained(distil[name]))
        for name in ("model_name_or_path", "teacher_model")
    )
    examples, losses, gaps = Parts(distil["model_name_or_path"], distil["data_file_paths"]).examples, [], []
    for group in groups_of(distil):
        (reply,) = group["completions"]
        own, taught = (
            plain_logprobs(*one, examples[group["row"]], reply["token_ids"]) for one in (student, teacher)
        )
        assert reply["teacher_logprobs"] == pytest.approx(taught.tolist(), abs=1e-4)
        gaps.append((own - taught).mean().item())
        losses.append((0.5 * (own - taught) ** 2 / 2).mean())
    torch.stack(losses).mean().backward()
    norm = torch.nn.utils.get_total_norm([one.grad for one in student[0].parameters() if one.grad is not None])
    (metrics,) = metrics_of(distil)
    assert (metrics["grad_norm"], metrics["teacher_kl"]) == pytest.approx((norm.item(), sum(gaps) / 6), rel=1e-3)


@pytest.mark.slow
def test_a_student_moves_to_its_teachers_answers_with_no_reward(distil, tmp_path):
    for answer, colour in zip("ab", ("red", "blue"), strict=True):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{answer}.png")
    rows = write_jsonl(tmp_path / "colours.jsonl", [row("?", one, image=f"{one}.png") for one in "ab" * 4])
    common = {"data_file_paths": rows, "question_template": "{Question}", "freeze_vision_modules": True}
    common |= {"use_cpu": True, "learning_rate": 3e-3, "max_completion_length": 2, "prompts_per_step": 4}
    teacher = {"model_name_or_path": distil["teacher_model"], "output_dir": tmp_path / "teacher"}
    succeed("cold-start", **common | teacher, reward_funcs="all_match", max_steps=40)
    # The student starts by guessing: it knows the two answers, and not which colour each belongs to.
    guesses = write_jsonl(tmp_path / "guesses.jsonl", [row("?", a, image=f"{b}.png") for a in "ab" for b in "ab"])
    student = {"model_name_or_path": distil["model_name_or_path"], "output_dir": tmp_path / "student"}
    succeed(
        "cold-start", **common | student | {"data_file_paths": guesses}, reward_funcs="all_match", max_steps=40
    )
    distil |= common | {"teacher_model": teacher["output_dir"], "model_name_or_path": student["output_dir"]}
    distil |= {"num_generations": 16, "max_steps": 30, "learning_rate": 1e-3}
    result = succeed("train", **distil | {"reward_funcs": "all_match"}, reward_weights=0, val_file_paths=rows)
    before, after = result.json["validation"]
    assert before["accuracy"] <= 0.5 and after["accuracy"] == 1
    first, *_, last = metrics_of(distil)
    assert last["teacher_kl"] < first["teacher_kl"] / 3 and last["advantage_abs"] == 0
    assert result.codes("warning") == ["held-out-overlap"]


@pytest.mark.slow
def test_episodes_align_on_the_sampled_tokens(distil, tmp_path):
    """The teacher is the student, so it repeats the student's log-probs unless it sees smaller images."""
    distil |= {"env": f"{GAMES}:Gallery", "max_turns": 3, "data_file_paths": None, "question_template": None}
    distil |= {"num_generations": 2, "prompts_per_step": 1, "reward_funcs": None}
    student = distil["model_name_or_path"]
    for name, teacher in {"same": student, "smaller": with_smaller_images(student, tmp_path / "t")}.items():
        succeed("train", **(own := distil | {"teacher_model": teacher, "output_dir": tmp_path / name}))
        for one in groups_of(own)[0]["completions"]:
            taught, sampled = (
                list(compress(one[key], one["loss_mask"])) for key in ("teacher_logprobs", "old_logprobs")
            )
            assert not all(one["loss_mask"]) and all(taught)
            assert (taught == pytest.approx(sampled, abs=1e-4)) == (name == "same")


def test_a_teacher_that_does_not_see_the_image_stops_the_run(distil, tmp_path):
    blind = shutil.copytree(distil["teacher_model"], tmp_path / "blind")
    weights = load_file(blind / "model.safetensors")
    save_file({k: v * ("patch_embed" not in k) for k, v in weights.items()}, blind / "model.safetensors")
    assert "does not see the image" in command("train", **distil | {"teacher_model": blind}).error["message"]


def test_a_teacher_with_another_tokenizer_is_refused_before_any_weight_loads(distil, tiny):
    assert command("check", **distil | {"teacher_model": tiny("idefics3")}).error["code"] == "teacher-mismatch"


@pytest.mark.slow
def test_check_counts_the_teacher_and_rehearses_with_it(distil):
    result = succeed("check", "--rehearse", **distil)
    assert result.json["memory"]["reference_gb"] == result.json["memory"]["weights_gb"] > 0
    assert result.json["rehearsal"]["moved"]["language"] > 0 and "no-signal" not in result.codes()


def test_no_reward_needs_a_teacher_and_rows_then_need_no_label(distil, tmp_path):
    assert command("config", reward_funcs="none").error["code"] == "settings-conflict"
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Why {n}?"} for n in range(6)])
    assert succeed("check", "--data_only", **distil | {"data_file_paths": rows}).json["rows"] == 6


@pytest.mark.slow
def test_a_run_without_rewards_is_read_from_its_console_output_and_is_evaluated_with_a_reward(distil, tmp_path):
    result = succeed("train", **distil | {"max_steps": 12, "prompts_per_step": 1})
    (log := tmp_path / "log.txt").write_text(result.stderr)
    steps = read_history(log).steps
    logged = [one["teacher_kl"] for one in metrics_of(distil)]
    assert [one["teacher_kl"] for one in steps] == pytest.approx(logged, rel=0.01) and "kl" not in steps[0]
    assert "no-signal" not in succeed("diagnose", log).codes()
    assert "--reward_funcs accuracy" in command("eval", distil["output_dir"]).error["fix"]
    assert succeed("eval", distil["output_dir"], reward_funcs="accuracy").json["rows"] == 6
