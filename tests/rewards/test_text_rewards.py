import pytest
from hypothesis import given
from hypothesis import strategies as st
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.extraction import answer_blocks, boxed_contents, choice_letter
from vlm_grpo.rewards.reply import Reply

from tests.support.rows import read_jsonl
from tests.support.running import ROOT

UPSTREAM = [case for case in read_jsonl(ROOT / "tests/fixtures/vlm_r1_rewards.jsonl") if case["method"] in GRADERS]


def score(method, text, truth):
    return GRADERS[method].grade(Reply(text, truth)).score


@pytest.mark.parametrize("case", UPSTREAM, ids=lambda case: case["method"])
def test_vlm_r1s_own_values(case):
    assert score(case["method"], case["response"], case["ground_truth"]) == pytest.approx(
        case["expected"], abs=1e-6
    )


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        ("12 cm", "12 cm", 1),
        ("12", "12 cm", 1),
        ("13 cm", "12 cm", 0),
        ("12 kg", "12 cm", 0),
        ("1,000", "1000", 1),
        ("There are 3 cats.", "3", 1),
        ("I see 2 and 1, so the answer is 3", "3", 1),
        ("x = 5", "5", 1),
        ("2+3=5", "5", 1),
        ("-5", "5", 0),
        (r"2\sqrt{3}", "2", 0),
        (r"\sqrt{12}", r"2\sqrt{3}", 1),
        (r"30^\circ", "30", 1),
        ("41 or 42", "42", 0),
        ("41, 42", "42", 0),
        ("41 42", "42", 0),
        ("maybe 41, maybe 42", "42", 0),
        (r"\boxed{41} \boxed{42}", "42", 0),
        ("9007199254740993", "9007199254740992", 0),
        ("gate 13", "gate 12", 0),
        ("(B)", "B", 1),
        ("A or B", "B", 0),
        ("B", "B. a dog", 1),
        ("vitamin C.", "vitamin C", 1),
        ("", "cat", 0),
    ],
)
def test_default(reply, truth, expected):
    assert score("default", f"<answer>{reply}</answer>", truth) == expected


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("(B)", "B"),
        ("**C**", "C"),
        ("B. A dog", "B"),
        ("I think it's C", "C"),
        ("A is right", "A"),
        ("A cat is shown, so D.", "D"),
        ("The answer is a dog, option B", "B"),
        ("Not A. The answer is (c).", "C"),
        ("The answer is B, I think.", "B"),
        ("答案是B。", "B"),
        (r"\boxed{\text{D}}", "D"),
        ("it's", None),
        ("I do not know", None),
        ("A or B", None),
        ("(A) or (B)", None),
        ("A, B, C, D", None),
        ("A. B. C. D.", None),
        ("A/B", None),
        ("The answer is A or B.", None),
        ("Answer: A, maybe C", None),
    ],
)
def test_choice_letters(text, letter):
    assert choice_letter(text) == letter


PIECES = ["<think>", "</think>", "<answer>", "</answer>", r"\boxed{", "{", "}", "A", " or ", "(b)", "\n", " ", "."]
SOUP = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)


@given(SOUP)
def test_parsers_equal_the_plain_patterns_and_never_raise(text):
    import re

    assert answer_blocks(text) == [block.strip() for block in re.findall(r"<answer>(.*?)</answer>", text, re.S)]
    assert score("format", text, "") == bool(
        re.fullmatch(r"<think>.*?</think>\s*<answer>.*?</answer>", text, re.S)
    )
    assert all(content in text for content in boxed_contents(text))
    assert sum(score("mcq", text, letter) for letter in "ABCD") <= 1
