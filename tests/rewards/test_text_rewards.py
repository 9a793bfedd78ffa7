import pytest
from hypothesis import given
from hypothesis import strategies as st
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.extraction import answer_blocks, boxed_contents, choice_letter
from vlm_grpo.rewards.reply import Reply

from tests.support.rows import read_jsonl
from tests.support.running import ROOT

UPSTREAM = read_jsonl(ROOT / "tests/fixtures/vlm_r1_rewards.jsonl")


def score(method, text, truth):
    return GRADERS[method].grade(Reply(text, truth)).score


@pytest.mark.parametrize("case", UPSTREAM, ids=lambda case: case["method"])
def test_scores_equal_those_of_vlm_r1(case):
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
        ("red cell", "red\xa0cell", 1),
        ("", "cat", 0),
    ],
)
def test_the_default_method(reply, truth, expected):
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


@pytest.mark.parametrize(
    ("reply", "truth", "expected"),
    [
        ("I do not know", "no", 0),
        ("No idea", "no", 0),
        ("yes or no", "yes", 0),
        ("Yes. No.", "yes", 0),
        ("Yes, there is no doubt", "yes", 1),
        ("maybe", "perhaps", 0),
    ],
)
def test_yes_no(reply, truth, expected):
    assert score("yes_no", reply, truth) == expected


@pytest.mark.parametrize(
    ("method", "reply", "truth", "expected"),
    [
        ("math", r"\boxed{\dfrac12}", r"\frac{1}{2}", 1),
        ("math", "12 or x = 13", "13", 0),
        ("easyr1_math", r"< think >a< /think > \boxed{0.5}", r"\frac{1}{2}", 1),
        ("easyr1_math", r"<think>a</think> \boxed{3}", "4", 0.1),
        ("easyr1_math", r"\boxed{4}", "4", 0.9),
        ("easyr1_math", "nothing", "None", 0),
        ("geo3k", r"<think>\boxed{1}</think> so \boxed{48^\circ}", "48", 1),
        ("geo3k", r"<think>a</think> \boxed{47, 48}", "48", 0.1),
        ("geo3k", r"<think>a</think> \boxed{2\sqrt{3}}", r"2 \sqrt { 3 }", 1),
        ("geo3k", r"<think>a</think> \boxed{\text{B}}", "B", 1),
        ("r1v", "<think>a</think><answer>3</answer>", "3", 1),
        ("r1v", "3", "3", 0.5),
        ("r1v", "<think>a</think><answer>4</answer>", "3", 0.5),
        ("android_gui", "I pick 2, not 1", "2", 1),
        ("android_gui", "none", "2", 0),
        ("gsm8k", "#### 3\nso #### 1,200.", "1200", 1),
        ("gsm8k", "#### 7", "Three and four. #### 7", 1),
        ("gsm8k", "7", "7", 0),
        ("gsm8k", "#### 7" + " " * 300, "7", 0),
        ("dapo", "Answer: $x = 1,000$ dollars", "1000", 1),
        ("dapo", "Answer: 41", "42", -1),
        ("dapo", "Answer: 41 or x = 42", "42", -1),
        ("dapo", "42", "42", -1),
        ("xtuner_dapo", r"\boxed{42}", "42", 1),
        ("xtuner_dapo", "Answer: 42.", "42", 1),
        ("xtuner_dapo", "**Answer:** 42", "42", 1),
    ],
)
def test_easyr1s_and_xtuners_rewards(method, reply, truth, expected):
    grade = GRADERS[method].grade(Reply(reply, truth, options={"max_response_length": 100}))
    assert grade.score == pytest.approx(expected)


@pytest.mark.parametrize(("tokens", "expected"), [(4096, 1), (6144, 0.75), (8192, 0.5), (9000, 0.5)])
def test_dapos_overlong_buffer(tokens, expected):
    options = {"max_response_length": 8192, "overlong_buffer_length": 4096, "overlong_penalty_factor": 0.5}
    grade = GRADERS["dapo"].grade(Reply("Answer: 1", "1", tokens, options=options))
    assert (grade.score, grade.accuracy) == (expected, 1)


def test_repetition_sees_a_list_that_was_cut_off():
    assert score("repetition", "```json\n[" + '{"bbox_2d": [1, 2, 3, 4], "label": "a"}, ' * 4, "") == -0.75


PIECES = ["<think>", "</think>", "<answer>", "</answer>", r"\boxed{", "{", "}", "A", " or ", "(b)", "\n", " ", "."]
RANDOM_REPLIES = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)


@given(RANDOM_REPLIES)
def test_parsers_equal_the_plain_patterns_and_never_raise(text):
    import re

    assert answer_blocks(text) == [block.strip() for block in re.findall(r"<answer>(.*?)</answer>", text, re.S)]
    assert score("format", text, "") == bool(
        re.fullmatch(r"<think>.*?</think>\s*<answer>.*?</answer>", text, re.S)
    )
    assert all(content in text for content in boxed_contents(text))
    assert sum(score("mcq", text, letter) for letter in "ABCD") <= 1
