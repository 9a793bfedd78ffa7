"""GLM's <|begin_of_box|> and <|end_of_box|>, which it writes around any final answer."""

import pytest
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Reply
from vlm_grpo.tools.evaluation.detection import listed_detections

CELLS = '[{"bbox_2d": [10, 20, 30, 40], "label": "cell"}]'


def marked(text):
    return text.replace("«", "<|begin_of_box|>").replace("»", "<|end_of_box|>")


@pytest.mark.parametrize(
    ("method", "answer", "truth", "score"),
    [
        ("default", "«3»", "3", 1),
        ("default", "Of the 5 cells, «3» are red.", "3", 1),
        ("default", "Of the 3 cells, «5» are red.", "3", 0),
        ("default", "It is a «cat».", "cat", 1),
        ("all_match", "«猫»", "猫", 1),
        ("all_match", "«cat» or «dog»", "cat", 0),
        ("math", "«\\frac{1}{2}»", "0.5", 1),
        ("mcq", "Not A, so «B».", "B", 1),
        ("yes_no", "«No»", "no", 1),
        ("r1v", "«3»", "3", 1),
        ("geo3k", "\\boxed{«3»}", "3", 1),
        ("gsm8k", "#### «3»", "3", 1),
        ("iou", "«[[10,20,30,40]]»", "[10, 20, 30, 40]", 1),
        ("iou", "«(10, 20, 30, 40)»", "[10, 20, 30, 40]", 1),
        ("iou", "«<10,20,30,40>»", "[10, 20, 30, 40]", 1),
        ("iou", "«[[10,20,30,40]]» or «[[50,50,60,60]]»", "[10, 20, 30, 40]", 0),
        ("odLength", f"I found «{CELLS}».", CELLS, 1),
        ("map", f"```json\n«{CELLS}»\n```", CELLS, 1),
    ],
)
@pytest.mark.parametrize("shape", ["<think>«9»?</think><answer>{}</answer>", "<think>«9»?</think>{}"])
def test_the_marked_answer_is_graded(method, answer, truth, score, shape):
    reply = Reply(marked(shape.format(answer)), truth, tags_asked="<answer>" in shape)
    assert GRADERS[method].grade(reply).accuracy == score


def test_evaluation_reads_the_marked_detections():
    assert [one.box for one in listed_detections(marked(f"<answer>See «{CELLS}».</answer>"))] == [(10, 20, 30, 40)]


def test_the_repetition_reward_sees_the_complete_reply():
    reply = Reply(marked("<answer>" + "the same six words once more " * 20 + "«3»</answer>"), "3")
    assert GRADERS["repetition"].grade(reply).score < -0.5
