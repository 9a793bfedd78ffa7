"""Reward files and environments convert coordinates in the same way in every command."""

import json

import pytest
from vlm_grpo.data.boxes import View
from vlm_grpo.rewards import label_to_pixels, reply_to_pixels
from vlm_grpo.rewards.image_view import image_view_of
from vlm_grpo.tools.model_views import FAMILY_SYNTAXES

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import command, exhaustive, succeed

MINE = """
from vlm_grpo.rewards import label_to_pixels, reply_to_pixels

def converted(view):
    return dict(zip("xyab", reply_to_pixels([28, 28], view) + label_to_pixels([0.5, 0.5], view)))

def main(completions, image_view):
    return [{"overall": 0, **converted(view)} for view in image_view]

class Mine:
    def __init__(self, extras):
        self.extras = extras
    def step(self, action):
        return {"reward": 0, "done": True}
    def get_metrics(self):
        return converted(self.extras["image_view"]) | {"width": self.extras["image_size"][0]}
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def test_points_and_boxes_are_converted_and_mistakes_are_named():
    view = json.loads(json.dumps(image_view_of(View((640, 480), (320, 120), "norm1000", "resized"))))
    assert reply_to_pixels((10, 10), view) == [20, 40]
    assert label_to_pixels([0, 250, 500, 1000], view) == [0, 120, 320, 480]
    for coordinates, given, text in (
        ([1, 2, 3], view, "pairs"),
        ("12", view, "pairs"),
        ([1, 2], None, "no image"),
    ):
        with pytest.raises(ValueError, match=text):
            reply_to_pixels(coordinates, given)
    with pytest.raises(TypeError, match="one reply"):
        reply_to_pixels([1, 2], [view])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", *exhaustive("qwen3_vl")])
def test_training_score_and_play_agree(family, tiny, mine, tmp_path):
    picture(tmp_path / "a.png", size=(300, 200))
    label = "[0.1, 0.1, 0.5, 0.5]"
    rows = [row("Which?", label, image="a.png"), row("Which one?", label, image="a.png", env_class="mine")]
    model = {"model_name_or_path": tiny(family), "max_pixels": 112 * 112, "box_frame": "unit"}
    data = {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows), "env_classes": {"mine": f"{mine}:Mine"}}
    short = {"prompts_per_step": 2, "num_generations": 2, "max_completion_length": 2, "max_steps": 1}
    succeed("train", **model, **data, **short, reward_funcs=mine, use_cpu=True, output_dir=tmp_path / "run")
    (metrics,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    expected = pytest.approx([75, 200 / 3, 150, 100] if family == "qwen2_5_vl" else [8.4, 5.6, 150, 100])

    def four(values, prefix):
        return [values[prefix + name] for name in "xyab"]

    assert four(metrics, "rewards/main/") == expected
    assert four(metrics, "rewards/env/") == expected and metrics["rewards/env/width"] == 300
    written = write_jsonl(tmp_path / "replies.jsonl", [{"response": "a", "image_size": [300, 200]}])
    assert four(succeed("score", written, **model, reward_funcs=mine).json["parts"][0], "main/") == expected
    assert four(succeed("play", **model, **data, row=1, replies="a").json["metrics"], "") == expected


@pytest.mark.slow
def test_the_table_of_syntaxes_is_that_of_the_families():
    from vlm_grpo.models.families.registry import FAMILIES

    assert {name: one.box_syntax for name, one in FAMILIES.items() if one.box_syntax != "list"} == FAMILY_SYNTAXES


def test_saved_predictions_give_a_reward_file_the_size_of_their_image(mine, tmp_path):
    rows = [{"response": "a", "ground_truth": "b", "image": str(picture(tmp_path / "a.png", size=(300, 200)))}]
    values = {"reward_funcs": mine, "box_frame": "unit", "reply_box_frame": "norm1000"}
    report = succeed("eval", predictions=write_jsonl(tmp_path / "replies.jsonl", rows), **values).json
    assert [report[f"rewards/main/{name}"] for name in "xyab"] == pytest.approx([8.4, 5.6, 150, 100])


def test_score_says_when_it_cannot_convert_as_training_would(mine, tmp_path):
    def score(values, **fields):
        reply = {"response": "(5, 5)", "ground_truth": [0, 0, 9, 9], **fields}
        path = write_jsonl(tmp_path / "replies.jsonl", [reply])
        return command("score", path, **{"reward_funcs": "point"} | values)

    sized = {"image_size": [300, 200]}
    assert score({}, **sized).codes() == []
    assert score({"model_name_or_path": "nobody/absent"}, **sized).codes() == ["box-frame"]
    assert score({"reply_box_frame": "resized"}, **sized).codes() == ["box-frame"]
    halved = score({"reply_box_frame": "resized"}, **sized, resized_size=[150, 100])
    assert (halved.codes(), halved.json["scores"]) == ([], [0])
    assert "image_size" in score({"reward_funcs": mine}).error["message"]
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl"}')
    assert score({"model_name_or_path": tmp_path}).codes() == ["box-frame"]
