"""Realistic replies: correct ones that are worded differently from the label, and wrong ones that look correct."""

import pytest
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Reply

QUOTING = "<think>I must use <answer> </answer> tags, or <answer>.</think>"
RIGHT = [
    ("default", "<think>2 red and 1 white.</think>\n\n3", "3"),
    ("mcq", "<think>A is a cat, C is a cow.</think>\n\nB", "B"),
    ("all_match", f"{QUOTING}<answer>cat</answer>", "cat"),
    ("iou", f"{QUOTING}<answer>[1, 1, 5, 5]</answer>", "[1, 1, 5, 5]"),
    ("default", "9 + 9 is 18.", "18"),
    ("default", "3:30 PM", "3:30"),
    ("default", "5 centimeters", "5 cm"),
    ("default", "5,000,000", "5 million"),
    ("default", "There are 3 cells in the 2nd image", "3"),
    ("default", "B. dog", "B. a dog"),
    ("math", "2√3", r"2\sqrt{3}"),
    ("math", "x > 3", "x>3"),
    *[("mcq", text, "B") for text in ("B. John F. Kennedy", "(B) Figure A.", "B (not A)", "B, since A is a cat")],
    ("mcq", "The best option is B, not C", "B"),
    ("yes_no", "Yes there is no doubt", "yes"),
    ("yes_no", "There is no cat.", "false"),
]
WRONG = [
    ("default", "<think>Maybe it is 3 but let me look again at the", "3"),
    ("mcq", "<think>Option B looks plausible but let me", "B"),
    ("default", "2 + 3 is not possible", "5"),
    *[("default", text, "3") for text in ("3 million", "not 3", "less than 3", "3 or four")],
    ("default", "10:30 PM", "10:30 AM"),
    ("default", "1:15", "2:30"),
    ("default", "2020-05-01", "2020-01-05"),
    ("default", "556-1235", "555-1234"),
    ("default", "5 g", "5 kg"),
    ("default", "E. faecalis", "E. coli"),
    ("default", "left or right", "left"),
    *[("math", text, "5") for text in ("x=3, x=5", "x != 5", "x>=5")],
    ("math", "5 km", "5 cm"),
    ("geo3k", r"\boxed{4} or \boxed{5}", "5"),
    ("gsm8k", "#### 18 or 19", "18"),
    ("android_gui", "1 or 2", "1"),
    ("iou", "<answer>[1, 1, 5, 5] or [6, 6, 9, 9]</answer>", "[1, 1, 5, 5]"),
    *[("mcq", text, "B") for text in ("<answer>B</answer> or <answer>C</answer>", "B. dog\nor maybe C")],
    *[("mcq", text, "B") for text in ("The answer is not B", "B is wrong")],
    *[
        ("yes_no", text, "no")
        for text in ("There is no way of knowing", "No one can tell", "I have no information")
    ],
    ("yes_no", "I cannot say yes", "yes"),
]


@pytest.mark.parametrize(("method", "text", "truth"), RIGHT)
def test_correct_replies_get_full_accuracy(method, text, truth):
    assert GRADERS[method].grade(Reply(text, truth)).accuracy == 1


@pytest.mark.parametrize(("method", "text", "truth"), WRONG)
def test_wrong_replies_get_zero_accuracy(method, text, truth):
    assert GRADERS[method].grade(Reply(text, truth)).accuracy == 0
