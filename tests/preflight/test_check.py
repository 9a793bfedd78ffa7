"""`vlm-grpo check`."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from vlm_grpo.generation.builtin.sampler import BuiltinSampler
from vlm_grpo.models.adapter import Adapter

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import REWARDS, command, flags, succeed
from tests.support.tiny_models import BUILDERS, TEXT_ONLY

REC = {"task_type": "rec", "is_reward_customized_from_vlm_module": True}


@pytest.fixture
def check(tiny, tmp_path):
    picture(tmp_path / "a.png", size=(640, 480))

    def run(rows, *words, family="qwen2_5_vl", model=None, **values):
        model = model or (None if family is None else tiny(family))
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        return command(
            "check",
            *words,
            *([] if model else ["--data_only"]),
            data_file_paths=path,
            model_name_or_path=model,
            **values,
        )

    return run


def ending_only_on_special_tokens(model, tmp_path):
    """A tiny model also ends its replies on a space, and `check` would correctly warn about that."""
    copy = shutil.copytree(model, tmp_path / "model")
    config = json.loads((copy / "generation_config.json").read_text())
    (copy / "generation_config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    return copy


def boxed(box, image="a.png"):
    return row("Where?", box, image=image)


def test_a_clean_run_reports_its_sizes_and_writes_nothing(run):
    result = succeed("check", **run | {"reward_funcs": "accuracy"})
    assert (result.json["rows"], result.json["steps"], result.codes()) == (6, 2, [])
    assert result.json["prompt_tokens"]["min"] < result.json["prompt_tokens"]["max"]
    assert not run["output_dir"].exists()


def test_data_only_needs_no_torch(mixed):
    code = "import sys; sys.modules['torch'] = None; from vlm_grpo.cli.main import run; run()"
    done = subprocess.run(
        [sys.executable, "-c", code, "check", "--data-only", *flags(data_file_paths=mixed)], capture_output=True
    )
    assert done.returncode == 0 and b"6 usable" in done.stdout


def test_one_check_reports_every_stages_errors_and_the_usable_rows(check):
    result = check([row(), row(image="none.png"), row(answer=""), row("x" * 5000)])
    found = {finding["code"]: finding["line"] for finding in result.json["findings"]}
    assert found == {"image-missing": 2, "label-unusable": 3, "prompt-too-long": 4}
    assert (result.status, result.json["rows"], result.json["bad_rows"]) == (2, 1, 3)


def test_the_prompt_limit_counts_image_tokens_and_the_suggested_pixels_fit(check):
    values = {"max_prompt_length": 30, "question_template": "{Question}", "reward_funcs": "accuracy"}
    rows = [row("Hi"), row("Hi", image="a.png")]
    error = check(rows, **values).error
    assert (error["code"], error["line"]) == ("prompt-too-long", 2)
    assert check(rows, **values, max_pixels=re.search(r"--max_pixels (\d+)", error["fix"])[1]).status == 0
    skipped = check(rows, **values, skip_bad_rows=True)
    assert (skipped.status, skipped.json["rows"], skipped.json["bad_rows"]) == (0, 1, 1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.slow
def test_a_truncated_image_is_found_and_skipped_only_on_request(check, tmp_path, suffix):
    complete = picture(tmp_path / f"cut.{suffix}", size=(300, 300)).read_bytes()
    (tmp_path / f"cut.{suffix}").write_bytes(complete[: len(complete) * 4 // 5])
    rows = [row(), row(image=f"cut.{suffix}")]
    assert (error := check(rows, family=None).error)["code"] == "image-broken" and error["line"] == 2
    assert check(rows, family=None, skip_bad_rows=True).codes("warning") == ["image-broken", "rows-skipped"]


@pytest.mark.parametrize("family", [family for family in BUILDERS if family not in TEXT_ONLY])
def test_the_ideal_box_earns_the_full_reward_through_each_familys_template(check, tiny, tmp_path, family):
    model = ending_only_on_special_tokens(tiny(family), tmp_path)
    result = check([boxed([64, 48, 321, 243]), boxed([5, 5, 6, 6])], model=model, **REC)
    assert result.status == 0 and not result.codes("warning")


@pytest.mark.parametrize(("family", "frame"), [("qwen2_5_vl", "resized"), ("qwen3_vl", "norm1000")])
def test_training_reads_replies_in_the_familys_frame(run, tiny, tmp_path, monkeypatch, family, frame):
    picture(tmp_path / "a.png", size=(640, 480))
    answers = {"resized": [0, 0, 56, 42], "norm1000": [0, 0, 500, 500]}  # the input is 112x84
    reply_with(monkeypatch, f"<think>a</think><answer>{{'bbox_2d': {answers[frame]}}}</answer>")
    rows = write_jsonl(tmp_path / "r.jsonl", [boxed([0, 0, 320, 240])] * 2)
    run |= {
        "model_name_or_path": tiny(family),
        "data_file_paths": rows,
        "reward_funcs": None,
        "question_template": None,
    }
    succeed("train", **run, **REC)
    metrics = read_jsonl(run["output_dir"] / "metrics.jsonl")[0]
    assert (metrics["rewards/accuracy"], metrics["rewards/format"]) == (1, 1)


def reply_with(monkeypatch, text):
    """A random model cannot write a box, so its replies are read as this text."""
    sample = BuiltinSampler.sample

    def sample_and_rewrite(*arguments, **keywords):
        groups = sample(*arguments, **keywords)
        for completion in (c for group in groups for c in group.completions):
            completion.text = text
        return groups

    monkeypatch.setattr(BuiltinSampler, "sample", sample_and_rewrite)


def test_a_rehearsal_names_the_frame_that_fits_the_replies(check, monkeypatch):
    reply_with(monkeypatch, "<answer>[0, 0, 500, 500]</answer>")
    rows, values = [boxed([0, 0, 320, 240])], {"reward_method": "iou", "max_completion_length": 4}
    result = check(rows, "--rehearse", **values)
    assert "box-frame" in result.codes("warning") and "--reply_box_frame norm1000" in result.stderr
    assert "box-frame" not in check(rows, "--rehearse", reply_box_frame="norm1000", **values).codes()


def test_labels_in_an_undeclared_frame_are_reported_even_when_rows_may_be_skipped(check):
    rows = [boxed([100, 100, 900, 950]), boxed([10, 10, 300, 300])]
    assert "box-frame" in check(rows, family=None, skip_bad_rows=True, **REC).codes("error")
    assert check(rows, family="internvl", box_frame="norm1000", **REC).status == 0
    assert "--box_frame unit" in check([boxed([0.1, 0.1, 0.5, 0.5])], family=None, **REC).error["fix"]
    assert (
        check([boxed([0, 0, 2000, 90])], family=None, box_frame="pixels", **REC).error["code"]
        == "box-outside-image"
    )


def test_0_to_1000_labels_on_large_images_get_a_finding_although_they_are_valid_pixels(check, tmp_path):
    picture(tmp_path / "large.png", size=(1920, 1080))
    rows = [boxed([100, 100, 900, 950], "large.png")] * 3
    assert check(rows, family=None, **REC).codes() == ["box-frame"]
    assert check(rows, family=None, box_frame="pixels", **REC).codes() == []


def test_a_prefilled_think_tag_keeps_the_format_reward_reachable(check, monkeypatch):
    for kwargs in ({}, {"enable_thinking": False}):
        assert check([row()], family="qwen3_5", chat_template_kwargs=kwargs).status == 0
    monkeypatch.setattr(
        "vlm_grpo.models.encoding.Encoder.reply_text", lambda self, ids: self.tokenizer.decode(ids)
    )
    assert check([row()], family="qwen3_5").error["code"] == "reward-unreachable"


def test_a_rehearsal_warns_when_the_model_never_writes_the_tags(check):
    result = check(
        [row(image="a.png")], "--rehearse", reward_method="mcq", reward_funcs="format", max_completion_length=4
    )
    assert {"low-parse-rate", "no-signal", "answer-too-long"} <= set(result.codes("warning"))


def test_several_boxes_are_refused_for_a_single_box_reward(check):
    error = check([boxed([[0, 0, 9, 9], [10, 10, 20, 20]])], family=None, **REC).error
    assert error["code"] == "label-unusable" and "odLength" in error["fix"]


def test_the_memory_estimate_counts_logits_and_names_what_to_change(check):
    def estimate(**values):
        return check(
            [row(image="a.png")], max_completion_length=1024, num_generations=64, prompts_per_step=1, **values
        )

    unchunked, chunked = (estimate(logprob_chunk_size=size).json["memory"] for size in (65536, 512))
    assert (
        unchunked["logits_gb"] == pytest.approx(65536 * 263 * 12 / 1e9, abs=1e-3) and chunked["logits_gb"] < 0.01
    )
    tight = estimate(logprob_chunk_size=65536, device_memory_gb=1.3)
    (finding,) = [finding for finding in tight.json["findings"] if finding["code"] == "memory-forecast"]
    suggested = dict(re.findall(r"--(\w+) (\w+)", finding["fix"]))
    assert "logprob_chunk_size" in suggested and estimate(device_memory_gb=1.3, **suggested).codes() == []


@pytest.mark.parametrize(
    ("rows", "values", "code"),
    [
        ([row()], {"question_template": "{Question}"}, "format-not-asked"),
        ([boxed([1, 2, 30, 40])], {}, "reward-mismatch"),
        ([row("<image>Where is it?")], {}, "media-count"),
        ([row()], {"reward_funcs": f"{REWARDS}:constant"}, "reward-flat"),
        ([row(file_name="a.png")], {}, "media-count"),
        ([row()], {"image_key": "imgs"}, "media-count"),
        ([row(answer=["cat", "kitten"])], {}, "reward-mismatch"),
        (
            [row(data_source="openai/gsm8k")],
            {"reward_by_source": {"gsm8k": "math"}, "reward_method": "default"},
            "setting-no-effect",
        ),
        ([boxed([10, 10, 300, 300])] * 10, {"box_frame": "norm1000", **REC}, "box-frame"),
        ([row()], {"box_frame": "unit"}, "setting-no-effect"),
        ([row()], {"reward_function_kwargs": {"format_weight": 0.3}}, "setting-no-effect"),
    ],
)
@pytest.mark.slow
def test_likely_mistakes_get_one_finding(check, rows, values, code):
    assert check(rows, family=None, **values).codes() == [code]


@pytest.mark.parametrize("method", ["geo3k", "easyr1_math", "r1v", "dapo", "gsm8k", "android_gui", "math"])
@pytest.mark.parametrize(
    "rewards", [["accuracy"], ["accuracy", "format", "length", "repetition"]], ids=["alone", "all"]
)
@pytest.mark.slow
def test_every_methods_ideal_reply_is_reachable(check, method, rewards):
    assert check([row(answer=2)], family="qwen3_5", reward_method=method, reward_funcs=rewards).status == 0


def test_a_label_is_an_error_if_its_ideal_reply_misses_the_reward(check):
    error = check([row(answer="{unbalanced")], family=None, reward_funcs="geo3k").error
    assert (error["code"], error["line"]) == ("reward-unreachable", 1)


def test_a_reward_file_is_tried_before_launch(check, tmp_path):
    (tmp_path / "mine.py").write_text("def main(completions, missing_column): return []")
    result = check([row()], reward_funcs=tmp_path / "mine.py")
    assert (result.status, result.error["code"]) == (2, "reward-raised") and "missing_column" in result.stderr


@pytest.mark.parametrize("family", [None, "qwen2_5_vl"])
def test_a_reward_file_can_read_the_image_grid_as_a_tensor(check, tmp_path, family):
    (tmp_path / "mine.py").write_text(
        "def main(completions, **k): return [g[1].item() for g in k['image_grid_thw']]"
    )
    assert check([row(image="a.png")], family=family, reward_funcs=tmp_path / "mine.py").status == 0


def test_the_contact_sheet_draws_boxes_in_the_declared_frame(check, tmp_path):
    Image.new("RGB", (624, 312), "white").save(tmp_path / "white.png")
    check(
        [boxed([500, 500, 1000, 1000], "white.png")],
        family=None,
        box_frame="norm1000",
        contact_sheet=tmp_path / "s.png",
        **REC,
    )
    red = Image.open(tmp_path / "s.png").split()[1].point(lambda green: 255 * (green == 0)).crop((0, 46, 320, 366))
    assert red.getbbox() == (156, 78, 313, 157)


@pytest.mark.parametrize(
    ("values", "parts"),
    [
        ({}, {"tower", "projector", "language"}),
        ({"freeze_vision_tower": True}, {"projector", "language"}),
        ({"use_peft": True, "bf16": True}, {"language"}),
    ],
)
def test_a_rehearsal_shows_that_the_image_matters_and_which_parts_change(run, values, parts):
    rehearsal = succeed("check", "--rehearse", **run, **values).json["rehearsal"]
    assert rehearsal["moved"].keys() == parts and min(rehearsal["image_effect"].values()) > 1e-3
    assert rehearsal["reward_std"] > 0 and not run["output_dir"].exists()


def test_a_rehearsal_catches_a_model_that_ignores_the_image(run, monkeypatch):
    encode = Adapter.encode_media
    monkeypatch.setattr(Adapter, "encode_media", lambda *a: tuple(torch.zeros(1) * one for one in encode(*a)))
    assert {"image-ignored", "wrong-weights-move"} == set(command("check", "--rehearse", **run).codes("error"))


@pytest.mark.parametrize(
    ("name", "values"), [("rec", REC), ("ovd", {"task_type": "odLength", "reward_method": "odLength"})]
)
@pytest.mark.slow
def test_real_micrographs_check_clean_and_train(shared, run, tmp_path, name, values):
    path = shared / f"data/bccd/{name}_train.jsonl"
    run |= {"data_file_paths": path, "reward_funcs": None, "question_template": None, **values}
    model = ending_only_on_special_tokens(run["model_name_or_path"], tmp_path)
    result = succeed("check", **run | {"max_completion_length": 3000, "model_name_or_path": model})
    assert (result.codes(), result.json["rows"]) == ([], len(read_jsonl(path)))
    assert succeed("train", **run).json["step"] == 2
