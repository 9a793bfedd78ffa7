"""The zoom environment, and the controls that `eval` runs for it."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from vlm_grpo.data.boxes import View
from vlm_grpo.data.example import Media, Message
from vlm_grpo.envs.crops import coverage, region_of
from vlm_grpo.envs.messages import from_chat, to_chat
from vlm_grpo.envs.zoom import Zoom
from vlm_grpo.rewards.image_view import image_view_of
from vlm_grpo.tools.evaluation.text import report_text

from tests.support.episodes import images_of
from tests.support.rows import read_jsonl, row, write_jsonl
from tests.support.running import command, succeed

PIXELS = np.random.default_rng(0).integers(0, 256, (400, 600, 3), dtype=np.uint8)
RIGHT = "<answer>cat</answer>"


def call(box, name="image_zoom_in_tool"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'bbox_2d': box}})}</tool_call>"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Stored on its side, as a phone stores a photo."""
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path_factory.mktemp("zoom") / "a.png"
    Image.fromarray(PIXELS).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    return str(path)


@pytest.fixture
def zoom(image):
    def start(frame="pixels", method="all_match", answer="cat", fields=None, **config):
        extras = {"image_view": image_view_of(View((600, 400), (150, 100), "pixels", frame)), **(fields or {})}
        extras |= {"grading": {"method": method, "answer": answer, "box_syntax": "json"}}
        env = Zoom(config, extras | {"max_turns": 3, "seed": 1})
        return env, from_chat(env.init(to_chat([Message("user", (Media(image), "What is it?"))]))[0])[0].text

    return start


def crop_of(step):
    (crop,) = images_of(from_chat(step["observations"]))
    return np.asarray(crop)


@pytest.mark.parametrize(
    ("frame", "box", "corner"),
    [
        ("pixels", [120, 100, 300, 200], "(600, 400)"),
        ("resized", [30, 25, 75, 50], "(150, 100)"),
        ("norm1000", [200, 250, 500, 500], "(1000, 1000)"),
    ],
)
def test_every_crop_has_the_pixels_of_the_original(zoom, frame, box, corner):
    env, prompt = zoom(frame)
    assert corner in prompt and "<answer>" in prompt
    for _ in range(2):
        assert np.array_equal(crop_of(env.step(call([0, 0, 9, 9]) + call(box))), PIXELS[100:200, 120:300])


@given(st.tuples(*[st.floats(-100, 700)] * 4), st.sampled_from([(600, 400), (30, 400)]))
def test_a_region_lies_in_the_image_holds_the_box_and_is_not_small(box, size):
    inside = (max(0, box[0]), max(0, box[1]), min(size[0], box[2]), min(size[1], box[3]))
    region = region_of(box, size, 56)
    assert (region is None) == (inside[2] <= inside[0] or inside[3] <= inside[1])
    for axis in (0, 1) if region else ():
        assert 0 <= region[axis] <= inside[axis] and inside[axis + 2] <= region[axis + 2] <= size[axis]
        assert region[axis + 2] - region[axis] >= min(56, size[axis])


def test_large_crops_are_scaled_down_and_thin_ones_are_grown(zoom):
    env, _ = zoom(max_crop_pixels=60_000, min_crop_side=1)
    assert crop_of(env.step(call([-5, -5, 9000, 9000]))).shape == (200, 300, 3)
    assert crop_of(env.step(call([0, 7, 600, 8]))).shape == (30, 600, 3)


@pytest.mark.parametrize(
    ("replies", "reward", "crops", "refused"),
    [
        ([RIGHT], 1, 0, 0),
        ([call([0, 0, 99, 99]), call([0, 0, 99, 99]), RIGHT], 1.5, 2, 0),
        ([call([0, 0, 99, 99]), "<answer>dog</answer>"], 0, 1, 0),
        ([call([0, 0, 99, 99]) + RIGHT], 1, 0, 0),
        ([f"<think>{call([0, 0, 99, 99])}</think>cat"], 1, 0, 0),
        ([call([99, 99, 0, 0]), call([700, 0, 800, 99]), RIGHT], 1, 0, 2),
        ([call([0, 0, 99, 99], "search"), "<tool_call>{", RIGHT], 1, 0, 2),
        ([f"<think>{RIGHT}?</think>{call([0, 0, 99, 99])}", RIGHT], 1.5, 1, 0),
        ([call([0, 0, 99, 99])] * 3, 0, 2, 1),
    ],
)
def test_the_bonus_needs_a_right_answer_and_a_real_crop(zoom, replies, reward, crops, refused):
    env, _ = zoom(tool_bonus=0.5)
    steps = [env.step(reply) for reply in replies]
    assert not any(step["done"] for step in steps[:-1])
    assert sum(step["reward"] for step in steps) + (0 if steps[-1]["done"] else env.finish()) == reward
    metrics = env.get_metrics()
    assert (metrics["success"], metrics["crops"], metrics["refused_calls"]) == (reward >= 1, crops, refused)


def test_giving_no_answer_is_not_better_than_a_wrong_one(zoom):
    assert zoom(method="dapo")[0].finish() == zoom(method="dapo")[0].step("Answer: dog")["reward"] == -1


def test_coverage_is_that_of_the_best_crop(zoom):
    from_label = zoom("norm1000", "point", "[0, 0, 120, 100]")[0]
    from_field = zoom("norm1000", fields={"where": [0, 0, 120, 100]}, target_key="where")[0]
    for env in (from_label, from_field):
        assert env.get_metrics()["target_coverage"] == 0
        env.step(call([100, 0, 500, 500])), env.step(call([500, 500, 900, 900]))
        assert env.get_metrics()["target_coverage"] == 0.5
    assert from_label.step("<answer>(190, 240)</answer>")["reward"] == 1
    assert "target_coverage" not in zoom()[0].get_metrics() and coverage((0, 0, 5, 5), (5, 5, 9, 9)) == 0


def test_the_controls_move_the_crop_or_remove_the_tool(zoom):
    first, again = (crop_of(zoom(crops="random")[0].step(call([120, 100, 300, 200]))) for _ in range(2))
    assert first.shape == (100, 180, 3) and np.array_equal(first, again)
    assert not np.array_equal(first, PIXELS[100:200, 120:300]) and zoom(crops="random")[1] == zoom()[1]
    env, prompt = zoom(crops="none")
    assert "tool" not in prompt and not images_of(from_chat(env.step(call([0, 0, 99, 99]))["observations"]))
    assert env.step(RIGHT)["reward"] == 1


@pytest.mark.parametrize(
    "config",
    [
        {"crop": 1},
        {"crops": False},
        {"tool_bonus": "1"},
        {"min_crop_side": 0},
        {"max_crop_pixels": 512},
        {"target_key": "absent"},
    ],
)
def test_a_wrong_option_is_named(zoom, config):
    with pytest.raises(ValueError, match=next(iter(config))):
        zoom(**config)


@pytest.mark.parametrize(
    ("has_image", "method", "code"),
    [(False, "default", "media-count"), (True, "point", "label-unusable"), (True, "llm", "setting-unsupported")],
)
def test_rows_that_zoom_cannot_use_are_refused(image, tmp_path, has_image, method, code):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row(image=image if has_image else None)])
    values = {"env": "zoom", "data_file_paths": rows, "reward_method": method}
    assert code in command("check", "--data_only", **values).codes("error")
    assert command("play", **values).error["code"] == code


@pytest.mark.slow
def test_eval_shows_that_only_the_chosen_crop_helps(tiny, image, tmp_path, monkeypatch):
    """A random model calls no tool, so its replies are replaced by those of a model that reads its crop."""
    from vlm_grpo.rollout.environment_runner import EnvironmentRunner

    append_reply, prompts = EnvironmentRunner._append_reply, []

    def reply_from_the_crop(self, live, turn):
        append_reply(self, live, turn)
        prompts.append(live.group.prompt.example)
        seen = [np.asarray(one) for one in images_of(live.session.observation)]
        text = RIGHT if seen and np.array_equal(seen[0], PIXELS[:200, :300]) else "<answer>dog</answer>"
        # The model sees the image at 112 x 84.
        live.completion.text = live.episode.replies[-1] = text if live.session.rewards else call([0, 0, 56, 42])

    monkeypatch.setattr(EnvironmentRunner, "_append_reply", reply_from_the_crop)
    rows = [
        row(image=image, env_class="zoom"),
        row("Plain?", image=image),
        row("And?", image=image, env_class="zoom"),
    ]
    values = {"model_name_or_path": tiny("qwen2_5_vl"), "max_pixels": 112 * 112, "use_cpu": True}
    values |= {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows), "reward_method": "all_match"}
    values |= {"max_completion_length": 2, "output_dir": tmp_path / "out"}
    report = succeed("eval", **values).json
    keys = ["accuracy_with_tool", "accuracy_without_tool", "accuracy_with_random_crop", "gain_over_random_crop"]
    assert [report[key] for key in keys] == [1, 0, 0, 1] and set(keys) < report["intervals"].keys()
    assert report["accuracy"] == pytest.approx(2 / 3) and "Accuracy without the tool" in report_text(report)
    assert {one.media[0].source for one in prompts} == {image}
    control = tmp_path / "out/without_tool.jsonl"
    assert [one["row"] for one in read_jsonl(control)] == [0, 2]
    control.write_text(control.read_text().splitlines(keepends=True)[0])
    prompts.clear()
    resumed = succeed("eval", **values).json
    assert len(prompts) == 2 and [resumed[key] for key in keys] == [1, 0, 0, 1]
