"""The method `temporal_iou`."""

import pytest
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Reply
from vlm_grpo.rewards.time_spans import span_in

from tests.support.rows import video, write_jsonl
from tests.support.running import command, succeed


@pytest.mark.parametrize(
    "text",
    [
        *(
            "[62.5, 70]",
            "[[62.5, 70.0]]",
            "62.5 to 70",
            "62.5-70",
            "62.5s – 70s",
            "从62.5秒到70秒",
            "1:02.5 - 1:10",
        ),
        *("00:01:02.500 --> 00:01:10.000", "The event happens in 62.5 - 70 seconds.", "t1=62.5, t2=70"),
        *('{"start": 62.5, "end": 70}', '{"end_time": "01:10", "start_time": "01:02.5"}', "Start:62.5 End:70"),
        "from <62.5 seconds> to <70.0 seconds>",
    ],
)
def test_a_span_is_read_in_seconds_or_as_clock_times(text):
    assert span_in(text) == (62.5, 70)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "5",
        "1:75",
        "9 to 2",
        "2 to 2",
        "2 or 9",
        "[-2, 9]",
        "2-4, 6-9",
        "1 to 2 minutes",
        "frames 2 to 9",
        "2,5 - 9,5",
    ],
)
def test_anything_but_one_span_in_a_known_unit_is_refused(text):
    assert span_in(text) is None and not GRADERS["temporal_iou"].can_grade(text)


@pytest.mark.parametrize(
    ("text", "score", "right", "parsed"),
    [
        ("<think>0 to 3?</think><answer>10 to 20</answer>", 1, 1, True),
        ("10 to 30", 0.5, 1, True),
        ("15 to 25", 1 / 3, 0, True),
        ("0 to 1000", 0.01, 0, True),
        ("20 to 30", 0, 0, True),
        ("<answer>0 to 5</answer><answer>10 to 20</answer>", 0, 0, False),
        ("<think>10 to 20", 0, 0, False),
    ],
)
def test_the_score_is_the_iou_and_half_counts_as_correct(text, score, right, parsed):
    grade = GRADERS["temporal_iou"].grade(Reply(text, "[10, 20]"))
    assert (grade.score, grade.accuracy, grade.parsed) == (pytest.approx(score), right, parsed)


def test_check_suggests_the_method_for_spans_of_a_video(tmp_path):
    video(tmp_path / "a.mp4", 4)

    def check(answer, question="When does it turn red?", **values):
        rows = [{"prompt": f"<video>{question}", "videos": ["a.mp4"], "answer": answer}]
        values = {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows), "prompts_per_step": 1} | values
        return command("check", "--data_only", **values, reward_funcs="accuracy")

    assert "--reward_method temporal_iou" in check([0.25, 0.75]).json["findings"][0]["fix"]
    assert check([2, 3], "Count the cats and the dogs.").json["labels"][0]["method"] != "temporal_iou"
    result = check([0.25, 0.75], reward_method="temporal_iou")
    assert result.codes() == [] and result.json["labels"][0]["kind"] == "time spans"
    assert "label-unusable" in check([0.75, 0.25], reward_method="temporal_iou").codes()


def test_eval_reports_recall_at_half_and_the_mean_iou(tmp_path):
    rows = [
        {"response": text, "ground_truth": [10, 20]} for text in ("10 to 18", "10 to 12", "never", "0:10-0:20")
    ]
    path = write_jsonl(tmp_path / "replies.jsonl", rows)
    report = succeed("eval", predictions=path, reward_method="temporal_iou").json
    assert [report[key] for key in ("accuracy", "parse_rate", "mean_temporal_iou")] == [0.5, 0.75, 0.5]
