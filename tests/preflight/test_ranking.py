"""`check` names the kind of the labels, and tries near misses on the rewards."""

import pytest
from vlm_grpo.rewards.catalog import METHODS
from vlm_grpo.rewards.label_kinds import LabelKind, kind_of
from vlm_grpo.rewards.reply import Reply
from vlm_grpo.training.preflight.ranking import near_misses

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command

OPTIONS = "Which are fruit? A. fig B. plum C. pear D. leek"
LABELS = [
    ("[1, 2, 30, 40]", "", LabelKind.BOX),
    ('[{"bbox_2d": [1, 2, 30, 40], "label": "cat"}]', "", LabelKind.BOX_LIST),
    ('{"action": "tap"}', "", LabelKind.JSON),
    *[(label, "", LabelKind.YES_NO) for label in ("Yes.", "false", "是", "否")],
    *[(label, "", LabelKind.LETTER) for label in ("A", "(c)", "Ｂ", "B. a dog")],
    *[(label, OPTIONS, LabelKind.LETTERS) for label in ("A,B,C", "A and C", "AC", "A、B")],
    ("AB", "Which side is the longest?", LabelKind.SHORT_TEXT),
    *[(label, "", LabelKind.UNROUNDED) for label in ("4.633587786259543", "-0.000123456789")],
    *[("4.634", question, LabelKind.UNROUNDED) for question in ("Give two decimals.", "结果保留2位小数。")],
    ("3.1415927", "Give it to 7 decimal places.", LabelKind.MATHS),
    ("4.600", "Give one decimal.", LabelKind.MATHS),
    *[(label, "", LabelKind.MATHS) for label in ("0", "-5", "4.63", ".5", "0.00000015")],
    *[(label, "", LabelKind.MATHS) for label in ("12 cm", r"\frac{1}{2}", "a+b")],
    *[(label, "", LabelKind.SHORT_TEXT) for label in ("cat", "red blood cell", "红细胞", "t-shirt", "n/a")],
    ("A cat sits on a red mat.", "", LabelKind.LONG_TEXT),
    ("一只黑色的猫正坐在门口的红色垫子上", "", LabelKind.LONG_TEXT),
]


@pytest.fixture
def check(tmp_path):
    def run(rows, **values):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        return command("check", "--data_only", data_file_paths=path, **values)

    return run


@pytest.mark.parametrize(("label", "question", "kind"), LABELS)
def test_the_suggested_method_ranks_right_replies_above_near_misses(label, question, kind):
    assert kind_of(label, question) is kind
    for pair in near_misses(kind, label, question):
        better, worse = (METHODS[kind.method].grade(Reply(text, label)) for text in (pair.better, pair.worse))
        assert better.accuracy == 1 and worse.accuracy == 0 and better.score > worse.score


def test_unrounded_labels_are_reported_until_they_are_graded_by_distance(check):
    rows = [row("Count.", 3), *(row("Rate it, with two decimals.", score) for score in (4.633587786, 4.389312977))]
    result = check(rows)
    (finding,) = result.json["findings"]
    assert (finding["level"], finding["code"], finding["line"]) == ("warning", "reward-unreachable", 2)
    assert "'4.63'" in finding["message"] and "--reward_method numeric" in finding["fix"]
    assert result.json["labels"] == [
        {"kind": "unrounded numbers", "rows": 2, "method": "numeric"},
        {"kind": "numbers or formulas", "rows": 1, "method": "math"},
    ]
    assert check(rows, reward_method="numeric").codes() == []


def test_sets_of_letters_graded_as_text_are_reported(check):
    rows = [row(OPTIONS, "A,B,C")]
    (finding,) = check(rows, reward_method="all_match").json["findings"]
    assert finding["code"] == "reward-mismatch" and "--reward_method mcq" in finding["fix"]
    assert check(rows, reward_method="mcq").codes() == []


def test_a_label_that_the_method_cannot_grade_names_one_that_can(check):
    assert "yes_no suits" in check([row(answer="no")], reward_method="numeric").error["fix"]


def test_boxes_graded_as_maths_are_reported(check, tmp_path):
    picture(tmp_path / "a.png")
    rows = [row("Where?", [1, 2, 30, 40], image="a.png")]
    assert check(rows, reward_method="math").codes() == ["reward-mismatch"]


def test_class_names_that_earn_credit_for_each_other_are_reported(check):
    names = ["red blood cell", "white blood cell", "platelet"] * 4
    (finding,) = check([row(f"Cell {n}?", name) for n, name in enumerate(names)]).json["findings"]
    assert finding["level"] == "note" and "0.80" in finding["message"] and "all_match" in finding["fix"]


@pytest.mark.parametrize(
    ("name", "score", "codes"),
    [
        ("main", "truth in reply", ["reward-mismatch"]),
        ("main", "f'{{{truth}}}' in reply", []),
        ("length_reward", "len(reply) < 12", []),
    ],
)
def test_a_task_reward_file_that_accepts_a_near_miss_is_reported(check, tmp_path, name, score, codes):
    (tmp_path / "mine.py").write_text(f"def {name}(reply, truth): return float({score})")
    result = check([row(answer="5"), row("More?", "42")], reward_funcs=f"{tmp_path / 'mine.py'}:{name}")
    assert result.codes() == codes and ("'15'" in result.stderr) == bool(codes)


def test_a_file_name_selects_the_shipped_template_unless_the_user_has_that_file(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {"reward_funcs": "easyr1_math", "format_prompt": "math.jinja"}
    assert command("config", **values).json["settings"]["format_prompt"] == "math"
    result = check([{"problem": "What is 6 times 7?", "answer": "42"}], **values)
    assert (result.json["rows"], result.codes()) == (1, ["settings-inferred"])
    (tmp_path / "math.jinja").write_text("{{ content }}")
    assert command("config", **values).json["settings"]["format_prompt"] == "math.jinja"
