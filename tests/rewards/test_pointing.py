"""The method `point`, from the grader to `check` and `eval`."""

import time
from typing import get_args

import pytest
from vlm_grpo.data.boxes import Syntax, View
from vlm_grpo.data.points import points_in, write_point
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.label_kinds import LabelKind
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply
from vlm_grpo.training.preflight.ranking import near_misses

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command, succeed

BOX = "[100, 20, 140, 40]"
CLICKS = [
    '```json\n[\n\t{"point_2d": [X, Y], "label": "tab 2"}\n]\n```',
    '<tool_call>\n{"name": "computer_use", "arguments": {"action": "left_click", "coordinate": [X, Y]}}',
    *("(X, Y)", "[X,Y]", "[[X, Y]]", "X, Y", "（X，Y）", "(X.0, Y.5)", "click(X, Y)", "[X Y]"),
    *("pyautogui.click(x=X, y=Y)", "click(y=Y, x=X)", '{"x": X, "y": Y}', "x: X\ny: Y"),
    *("click(point='<point>X Y</point>')", "<point>[[X, Y]]</point>", '<points x1="X" y1="Y" alt="a">a</points>'),
    "Thought: not the icon at (5, 5).\nAction: click(start_box='<|box_start|>(X,Y)<|box_end|>')",
    "<think>(5, 5) or (9, 9)?</think><answer>(X, Y)</answer>",
    "Next to (5, 5) is <|begin_of_box|>[[X,Y]]<|end_of_box|>",
    *("(X, Y), so click(X, Y)", '{"bbox_2d": [0, 0, 900, 900], "point_2d": [X, Y]}'),
]


def grade(text, truth=BOX, **fields):
    return GRADERS["point"].grade(Reply(text, truth, **fields))


@pytest.mark.parametrize("form", CLICKS)
def test_a_click_is_read_in_every_syntax(form):
    def click(x, y):
        return grade(form.replace("X", str(x)).replace("Y", str(y)))

    assert [click(120, 30), click(30, 120), click(141, 30)] == [Grade(1), Grade(0), Grade(0)]


@pytest.mark.parametrize(
    "text",
    [
        *("(110, 25), (130, 35)", "[[120, 30], [5, 5]]", "(120, 30) or x=5, y=5", "(120, 30) [0, 0, 9, 9]"),
        '[{"point_2d": [120, 30]}, {"point_2d": [121, 30]}]',
        '<points x1="120" y1="30" x2="125" y2="35">a</points>',
        "<answer>(5, 5)</answer><answer>(120, 30)</answer>",
        "<|begin_of_box|>[120, 30]<|end_of_box|> <|begin_of_box|>[5, 5]<|end_of_box|>",
        *("Action: click(5, 5)\nAction: click(120, 30)", "<think>(120, 30)", "[120, 30, 7]", "the button", ""),
    ],
)
def test_several_points_or_none_earn_nothing(text):
    assert grade(text) == UNPARSED


def test_a_box_counts_as_its_centre():
    for text in ('{"bbox_2d": [0, 0, 240, 60]}', "(0, 0, 240, 60)", '{"x1": 0, "y1": 0, "x2": 240, "y2": 60}'):
        assert grade(text) == Grade(1)
    assert grade("[0, 0, 1000, 1000]") == Grade(0)
    assert grade("ok(0,0),(240,60)", box_syntax="corners") == Grade(1)


@pytest.mark.parametrize(
    ("frame", "corner", "outside"),
    [
        ("pixels", "(320, 240)", "(321, 240)"),
        ("resized", "(140, 70)", "(140, 71)"),
        ("norm1000", "(100, 100)", "(99, 100)"),
        ("unit", "(.1, 0.5)", "(.1, 0.51)"),
    ],
)
def test_the_edge_of_the_box_is_inside_in_every_frame(frame, corner, outside):
    for label_frame, label in (("pixels", "[64, 48, 320, 240]"), ("unit", "[0.1, 0.1, 0.5, 0.5]")):
        view = View((640, 480), (280, 140), label_frame, frame)
        assert [grade(text, label, view=view).score for text in (corner, outside)] == [1, 0]


def test_written_points_are_read_back_and_near_misses_lose():
    for syntax in get_args(Syntax):
        assert points_in(write_point((100, 0.25), syntax), syntax) == [(100, 0.25)]
    pairs = near_misses(LabelKind.CLICK_TARGET, BOX, "")
    assert [(grade(pair.better).score, grade(pair.worse).score) for pair in pairs] == [(1, 0)] * 2


def test_a_reply_that_loops_is_read_quickly():
    start = time.process_time()
    for piece in ("(1 ", " ", "x=1 ", "9", "[1,1,2,2](3,3)"):
        assert grade(piece * 5000).score == 0
    assert time.process_time() - start < 2


@pytest.mark.parametrize("frame", ["pixels", "norm1000", "unit"])
def test_check_accepts_the_gui_recipe_and_checks_its_labels(frame, tmp_path):
    picture(tmp_path / "a.png")

    def check(*labels):
        path = write_jsonl(tmp_path / "rows.jsonl", [row("Save", label, image="a.png") for label in labels])
        values = {"recipe": "gui-grounding", "prompts_per_step": 1, "reply_box_frame": frame}
        return command("check", "--data_only", data_file_paths=path, **values)

    result = check("[4, 4, 20, 20]", "[30, 7, 31, 8]")
    assert result.codes() == []
    assert result.json["labels"] == [{"kind": "boxes to click in", "rows": 2, "method": "point"}]
    if frame == "pixels":
        assert check("[4, 4, 20, 20]", "[12, 12]").error["code"] == "label-unusable"
        assert "box-outside-image" in check("[4, 4, 20, 20]", "[4, 4, 200, 20]").codes()


def test_eval_reports_the_share_of_hits_and_names_a_better_frame(tmp_path):
    replies = ["(600, 300)", "(550, 250)", "(120, 30)", "I cannot see it."]
    rows = [{"response": text, "ground_truth": BOX, "image_size": [200, 100]} for text in replies]
    values = {"predictions": write_jsonl(tmp_path / "replies.jsonl", rows), "reward_method": "point"}
    result = succeed("eval", **values)
    assert [result.json[key] for key in ("accuracy", "parse_rate", "lenient_accuracy")] == [0.25, 0.75, 0.75]
    assert "mean_iou" not in result.json and "--reply_box_frame norm1000" in result.stderr
    assert succeed("eval", **values, reply_box_frame="norm1000").json["accuracy"] == 0.5
