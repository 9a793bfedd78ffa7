import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vlm_grpo.data.boxes import View, boxes_in, detections_in, iou, write_box
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Reply

DETECTION = ["map", "od_ap", "od_ap50", "odLength", "weighted_sum"]


def tagged(text):
    return f"<think>a</think><answer>{text}</answer>"


def listed(*items):
    return f"```json\n{json.dumps([{'bbox_2d': box, 'label': label} for box, label in items])}\n```"


def score(method, text, truth, **fields):
    return GRADERS[method].grade(Reply(text, truth, **fields)).score


CAT, DOG = ([10, 10, 50, 50], "cat"), ([60, 60, 90, 90], "dog")


@pytest.mark.parametrize(
    ("frame", "box"),
    [("pixels", [64, 48, 320, 240]), ("resized", [28, 14, 140, 70]), ("norm1000", [100, 100, 500, 500])],
)
@pytest.mark.parametrize(
    ("label_frame", "label"), [("pixels", [64, 48, 320, 240]), ("unit", [0.1, 0.1, 0.5, 0.5])]
)
def test_the_same_region_scores_1_in_any_pair_of_frames(frame, box, label_frame, label):
    view = View((640, 480), (280, 140), label_frame, frame)
    assert score("iou", tagged(box), str(label), view=view) == pytest.approx(1)
    for method in DETECTION:
        assert score(method, tagged(listed((box, "a"))), listed((label, "a")), view=view) == pytest.approx(1)


def test_each_family_is_read_in_its_own_syntax():
    corners, plain = "cat(0,0),(10,5)", "[0, 0, 10, 5]"
    assert score("iou", corners, "[0, 0, 10, 10]", box_syntax="corners") == 0.5
    assert score("iou", plain, "[0, 0, 10, 10]") == 0  # the prompt asked for tags
    assert score("iou", plain, "[0, 0, 10, 10]", tags_asked=False) == 0.5
    earned = {
        syntax: [
            score("rec_format", tagged(text), "", box_syntax=syntax) for text in (f"{{{plain}}}", plain, corners)
        ]
        for syntax in ("json", "corners", "list", "box_tokens")
    }
    assert earned == {"json": [1, 0, 0], "corners": [1, 0, 1], "list": [1, 1, 0], "box_tokens": [1, 1, 1]}


def test_one_pixel_boxes_match_and_inverted_ones_do_not():
    assert score("iou", tagged([5, 5, 6, 6]), "[5, 5, 6, 6]") == 1
    assert score("iou", tagged([9, 9, 0, 0]), "[0, 0, 9, 9]") == 0


@pytest.mark.parametrize("method", DETECTION)
def test_sets_of_boxes_and_the_empty_answer(method):
    both = listed(CAT, DOG)
    assert score(method, tagged(both), both) == 1
    assert 0 < score(method, tagged(listed(CAT)), both) < 1
    assert score(method, tagged(listed(CAT, (CAT[0], "unicorn"))), listed(CAT)) < 1
    assert [score(method, tagged(text), "None") for text in ("None", "[]", listed(CAT), "blah", "")] == [
        1,
        1,
        0,
        0,
        0,
    ]
    assert score(method, tagged("None"), both) == 0


@pytest.mark.parametrize("method", DETECTION)
def test_garbage_and_unusable_labels_earn_nothing(method):
    unfenced = json.dumps([{"bbox_2d": CAT[0], "label": "cat"}])
    assert score(method, tagged(listed(CAT)), unfenced) == 1
    assert score(method, tagged("blah"), unfenced) == 0
    assert score(method, tagged("blah"), "blah") == score(method, tagged("None"), "blah") == 0
    assert score(method, tagged('```json\n[1, {"bbox_2d": [NaN, 0, 1, 1]}]\n```'), "None") == 0


def test_a_matched_box_without_a_label_has_the_wrong_label():
    assert score("weighted_sum", tagged('[{"bbox_2d": [10, 10, 50, 50]}]'), listed(CAT)) == pytest.approx(0.3)


NUMBERS = st.integers(0, 4000) | st.floats(0, 4000).map(lambda value: round(value, 3))
BOXES = st.tuples(NUMBERS, NUMBERS, NUMBERS, NUMBERS)
FRAMES = st.sampled_from(["pixels", "resized", "norm1000", "unit"])
SIZES = st.tuples(st.integers(1, 5000), st.integers(1, 5000))
JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["cat", ""]) | BOXES,
    lambda inner: st.lists(inner, max_size=4) | st.fixed_dictionaries({"bbox_2d": inner, "label": inner}),
    max_leaves=10,
)


@given(BOXES, st.sampled_from(["json", "corners", "list", "box_tokens"]))
def test_a_written_box_reads_back(box, syntax):
    assert boxes_in(f"It is at {write_box(box, syntax)}.") == [box]


@given(BOXES, BOXES, SIZES, SIZES, FRAMES, FRAMES)
def test_frame_conversion_is_invertible_and_keeps_iou(a, b, size, resized, source, target):
    view = View(size, resized)
    there = [view.convert(box, source, target) for box in (a, b)]
    assert view.convert(there[0], target, source) == pytest.approx(a)
    assert 0 <= iou(a, b) <= 1 and iou(*there) == pytest.approx(iou(b, a), abs=1e-6)


@given(JSON, st.integers(0, 200), st.sampled_from([*DETECTION, "iou", "rec_format"]))
def test_any_complete_or_truncated_json_gets_a_bounded_score(value, cut, method):
    text = json.dumps(value)
    for reply in (text, text[:cut]):
        assert 0 <= score(method, tagged(f"```json\n{reply}\n```"), listed(CAT)) <= 1
        assert -1 < score("repetition", reply, "") <= 0
        assert all(one.box is None or len(one.box) == 4 for one in detections_in(reply) or [])
