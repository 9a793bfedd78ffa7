"""A different value never earns full credit. The same value earns full credit in any spelling or spacing."""

import time
import unicodedata
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vlm_grpo.rewards import maths
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Reply

BY_VALUE = ("default", "math", "easyr1_math", "r1v")
SAME = [
    ("1 1/4", "5/4"),
    ("11 5/6", "71/6"),
    ("-1 1/4", "-1.25"),
    (r"1\frac{1}{4}", "1.25"),
    ("1¼", "1.25"),
    ("1又1/4", "1.25"),
    ("2^{-99}", r"\frac{1}{2^{99}}"),
    ("2^10", "1024"),
    ("1e-9", "10^{-9}"),
    (r"1.5 \times 10^{-7}", "0.00000015"),
    (r"0.\overline{3}", "1/3"),
    (r"0.1\overline{6}", "1/6"),
    ("1/3", "0.3333333333333333"),
    ("12.5%", "0.125"),
    (r"25\%", "25"),
    ("25", r"25\%"),
    ("３²", "9"),
    ("−５", "-5"),
    ("negative 5", "-5"),
    ("2π", r"2\pi"),
    ("sqrt(12)", r"2\sqrt{3}"),
    (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt{2}}{2}"),
    ("(x+y)^2", "x^2+2xy+y^2"),
    ("0.5x+1", r"1+\frac{x}{2}"),
    ("(0.5, 2)", r"\left( \frac{1}{2}, 2 \right)"),
    ("(1,200)", "(1, 200)"),
    (r"[2, \infty)", r"[2,\infty)"),
    ("3, 2", "2, 3"),
    ("x = 3 or x = 2", "x=2, x=3"),
    ("5", "x=5"),
    ("2 < x", "x > 2"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
    (r"10,\!000", "10000"),
    (r"\$18.90", "18.9"),
    (r"12 \text{ cm}^2", "12"),
    ("12平方厘米", "12 cm²"),
    ("60 km/h", "60"),
    ("It's 3, I think!", "3"),
    ("The area is 12 cm^2 in all.", "12"),
    ("The angle is 30°.", "30"),
    ("Total: **3** (three)", "3"),
    (r"It is $\frac{1}{2}$ of the cake.", "0.5"),
    ("先有2个，再加1个，答案是3。", "3"),
    ("第2张图里有3只猫。", "3"),
    ("3万", "30000"),
    ("3十万", "300000"),
    ("2百亿", "20000000000"),
    ("5千米", "5 km"),
    ("负3", "-3"),
    ("百分之25", "0.25"),
    ("9^{9^9}", "9^{9^{9}}"),
    *[(text, "3") for text in ("three", "三", "三个", "≈ 3", "`3`", "3 N", "3kW", r"\log_2 8", "|AB| = 3")],
    ("3", "three"),
    ("2(3)", "6"),
    ("2(x+1)(x-1)", "2x^2-2"),
    ("零下5度", "-5"),
    ("0.333...", "1/3"),
    (r"\sin 30^\circ", r"\frac 1 2"),
    (r"32,\! 349", "32349"),
    (r"125\textnormal{ miles}", "125"),
    ("3 km", "3 km east"),
    ("X + 1", "1+x"),
    ("b + a", "a+b"),
    (r"\begin{pmatrix}1\\2\end{pmatrix}+\begin{pmatrix}1\\2\end{pmatrix}", r"\begin{pmatrix}2\\4\end{pmatrix}"),
]
DIFFERENT = [
    ("1 1/4", "11/4"),
    ("1¼", "11/4"),
    ("3²", "32"),
    (r"\frac{1}{2^{98}}", r"\frac{1}{2^{99}}"),
    (r"\frac{1}{2006!}", r"\frac{1}{2004!}"),
    (r"x+\frac{1}{2^{98}}", r"x+\frac{1}{2^{99}}"),
    ("(1, 2^{-98})", "(1, 2^{-99})"),
    (r"\pi+10^{-30}", r"\pi"),
    ("0.0000001", "0.0000002"),
    ("1e-400", "0"),
    ("0.10000000000000000001", "0.1"),
    ("0.333333", "1/3"),
    (r"0.\overline{3}", "0.3"),
    *[(text, "2") for text in ("2ab", "2xy", "2 xy", "2t", "2π", "2 squared", "2 and a half", "half of 2", "2万")],
    ("2十", "2"),
    ("2百亿", "200"),
    *[(text, "2") for text in (r"2 \text{ million}", r"\unknown{3} + 2", "2+", "negative 2", "It is 2x.")],
    *[(text, "2") for text in ("不是2", "大于2", "2或3", "2或三", "2个以上", "负2", "2的平方")],
    ("x^2+3xy+y^2", "x^2+2xy+y^2"),
    ("x+2m", "x+2"),
    ("a-b", "a+b"),
    ("q - p", "p - q"),
    *[(text, "5") for text in ("2(3)", "5M", "5 bn", "5 millions", "5多", "5 below zero", "零下5度", "four")],
    ("2(0.5)", "2.5"),
    ("(2)(3)", "5"),
    ("5 mW", "5 MW"),
    ("5 MB", "5 GB"),
    ("3 km west", "3 km east"),
    ("向西3米", "向东3米"),
    ("decreased by 5%", "increased by 5%"),
    ("CD = 5", "AB=5"),
    ("2abce", "2abcd"),
    ("ten", "two"),
    ("101_3", "101_2"),
    ("2f'(x)", "2f(x)"),
    ("R^2-r^2", "r^2-R^2"),
    ("(2, 1)", "(1, 2)"),
    ("[1, 2)", "[1, 2]"),
    ("y=5", "x=5"),
    ("12 cm^3", "12 cm^2"),
    ("5米", "5厘米"),
    ("4 hours 20 minutes", "3 hours 20 minutes"),
    ("20 hours 3 minutes", "3 hours 20 minutes"),
]
FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


def accuracy(method, answer, truth):
    grader = GRADERS[method]
    return grader.grade(Reply(grader.ideal.format(answer), truth, options={"max_response_length": 9})).accuracy


@pytest.mark.parametrize(("answer", "truth"), SAME)
def test_the_same_value_is_right(answer, truth):
    assert {method: accuracy(method, answer, truth) for method in BY_VALUE} == dict.fromkeys(BY_VALUE, 1)


@pytest.mark.parametrize(("answer", "truth"), DIFFERENT)
def test_a_different_value_earns_nothing(answer, truth):
    methods = (*BY_VALUE, "dapo")
    assert {method: accuracy(method, answer, truth) for method in methods} == dict.fromkeys(methods, 0)


@pytest.mark.parametrize(
    ("method", "answer", "truth", "expected"),
    [
        *[
            ("mcq", text, "B", 1)
            for text in ("选B，不选A", "Ｂ", "（Ｂ）", "B、猫", "A不对，应选B。", "B，因为A是狗")
        ],
        *[
            ("mcq", text, "B", 0)
            for text in ("不是B", "不选B", "B是错的", "排除B", "选B或C", "答案是B还是C", "Not B")
        ],
        *[
            (m, t, "A,B,C", 1)
            for m in ("default", "mcq")
            for t in ("A, B and C", "C, B, A", "ABC", "答案是A、B和C。")
        ],
        *[(m, t, "A,B,C", 0) for m in ("default", "mcq") for t in ("A,B,D", "A, B", "A,B,C,D", "A, B or C")],
        ("mcq", "C and A, not B", "AC", 1),
        ("default", "A, B, C", "C, A, B", 0),
        ("default", "C A B", "C, A, B", 1),
        *[(m, t, "是", 1) for m in ("default", "yes_no") for t in ("是的。", "对", "Yes", "是的，没有问题")],
        *[
            (m, t, "是", 0)
            for m in ("default", "yes_no")
            for t in ("不是", "是或否", "是不是", "不确定", "这是猫")
        ],
        *[("yes_no", text, "no", 1) for text in ("否", "不是，这是狗。", "图中没有猫。", "答案是否")],
        *[("yes_no", text, "no", 0) for text in ("不知道", "没有办法判断", "有")],
        ("default", "know", "no", 0),
        ("default", '{"answer": 3}', "3", 1),
        ("math", "So we get $p - q$ here.", "p-q", 1),
        ("math", "It is not $p - q$.", "p-q", 0),
        ("math", r"\boxed{2} and \boxed{1}", "1, 2", 1),
        ("math", r"\boxed{2} and \boxed{1}", "1", 0),
        ("default", "不是猫", "猫", 0),
        ("default", "not a cat", "cat", 0),
        ("default", "猫或狗", "猫", 0),
        ("default", "3", "图3中的猫", 0.3333),
        ("default", "2020年5月1日", "2020年1月5日", 0),
        ("all_match", "红 细胞。", "红细胞", 1),
        *[("gsm8k", text, "1", 0) for text in ("1/2", "1 1/4", "1e5", "1 million", "1²", "1或2")],
        ("gsm8k", "1,2", "12", 0),
        ("gsm8k", "１２。", "12", 1),
        ("android_gui", "10", "1", 0),
        ("iou", "[１，１，５，５]", "[1, 1, 5, 5]", 1),
        ("od_ap", '[{"bbox_2d": [1, 1, 5, 5], "label": "ＴＶ"}]', '[{"bbox_2d": [1, 1, 5, 5], "label": "TV"}]', 1),
    ],
)
def test_choices_and_text_in_english_and_chinese(method, answer, truth, expected):
    assert accuracy(method, answer, truth) == pytest.approx(expected, abs=1e-3)


def test_repetition_is_seen_without_spaces():
    assert GRADERS["repetition"].grade(Reply("让我再看一看这张图片。" * 40, "")).score < -0.8


def test_numeric_ranks_by_distance():
    grades = [GRADERS["numeric"].grade(Reply(text, "4")) for text in ("8/2", "It is 4.1.", "3", "9", "4 or 5")]
    assert [grade.score for grade in grades] == pytest.approx([1, 0.975, 0.75, 0, 0])
    assert [grade.accuracy for grade in grades] == [1, 1, 0, 0, 0]
    assert GRADERS["numeric"].grade(Reply("3", "4", options={"tolerance": 0.25})).accuracy == 1


@pytest.mark.parametrize(
    "answer",
    [
        *("[" * 300, "(" * 40 + "1", "1" + " " * 4000 + "+", "1" * 5000, "1+" * 2000, "\n" * 4000 + "x"),
        *("9^{9^{9}}", "9^{9^{9^{9^9}}}", "(10^{9})!", "2^{-10^{12}}", "(x+1)^{9^{9}}", "|1" * 40),
    ],
    ids=lambda answer: repr(answer[:16]),
)
def test_degenerate_replies_are_graded_wrong_quickly(answer):
    maths.warm_up()
    start = time.process_time()
    assert [accuracy(method, answer, "4") for method in (*BY_VALUE, "numeric")] == [0] * 5
    assert time.process_time() - start < 2


@st.composite
def spellings(draw, value):
    top, bottom, factor = abs(value.numerator), value.denominator, draw(st.integers(1, 3))
    forms = [f"{top * factor}/{bottom * factor}", f"{top} / {bottom}", rf"\dfrac{{ {top} }}{{ {bottom} }}"]
    if top > bottom > 1:
        forms.append(f"{top // bottom} {top % bottom}/{bottom}")
    if 10**40 % bottom == 0:
        digits = str(top * 10**40 // bottom).zfill(41)
        forms += [f"{int(digits[:-40]):,}.{digits[-40:].rstrip('0')}0", f"{int(digits)}e-40"]
    text = draw(st.sampled_from(["-", "−"] if value < 0 else [""])) + draw(st.sampled_from(forms))
    if "\\" not in text and draw(st.booleans()):
        text = text.translate(FULL_WIDTH)
    return draw(st.sampled_from(["{}", "  {} ", "${}$", "x = {}", "The answer is {}.", "答案是{}。"])).format(text)


VALUES = st.builds(Fraction, st.integers(-(10**6), 10**6), st.sampled_from([1, 3, 4, 7, 100, 10**12, 2**40]))
CHANGES = st.builds(lambda sign, power: Fraction(sign, 10**power), st.sampled_from([-1, 1]), st.integers(0, 30))


@settings(max_examples=100)
@given(st.data(), VALUES, CHANGES, st.sampled_from(BY_VALUE))
def test_only_the_value_counts(data, value, change, method):
    truth = data.draw(st.sampled_from([str(value), rf"\frac{{{value.numerator}}}{{{value.denominator}}}"]))
    assert accuracy(method, data.draw(spellings(value)), truth) == 1
    assert accuracy(method, data.draw(spellings(value + change)), truth) == 0


@given(st.integers(-(10**25), 10**25), st.integers(1, 1000), st.sampled_from([*BY_VALUE, "dapo", "gsm8k"]))
def test_integers_of_any_size(value, change, method):
    assert accuracy(method, f"{value:,}".translate(FULL_WIDTH), str(value)) == 1
    assert accuracy(method, f"{value + change:,}", str(value)) == 0


@settings(max_examples=25)
@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 40), st.sampled_from(["", " "]))
def test_only_the_polynomial_counts(a, b, power, space):
    truth = f"x^2+{a + b}x+{a * b}"
    factored = f"(x{space}+{space}{a}){space}({b}+x)"
    assert accuracy("default", factored, truth) == 1
    assert accuracy("default", f"{factored}+10^{{-{power}}}", truth) == 0


@given(
    st.lists(st.integers(1, 400), min_size=4, max_size=4),
    st.integers(0, 3),
    st.sampled_from([",", ", ", " , ", "，"]),
    st.sampled_from(["", ".0"]),
)
def test_only_the_box_counts(sides, moved, comma, decimals):
    box = [*sides[:2], sides[0] + sides[2], sides[1] + sides[3]]
    assert accuracy("iou", f"[{comma.join(f'{value}{decimals}' for value in box)}]", str(box)) == 1
    assert accuracy("iou", str([value + (place == moved) for place, value in enumerate(box)]), str(box)) < 1


LETTERS = st.lists(st.sampled_from("ABCDEF"), min_size=2, unique=True)


@given(
    LETTERS,
    LETTERS,
    st.sampled_from([",", ", ", " ", " and ", "、", "，", ""]),
    st.sampled_from(["default", "mcq"]),
)
def test_only_the_set_of_letters_counts(truth, other, separator, method):
    label = ",".join(sorted(truth))
    assert accuracy(method, separator.join(truth), label) == 1
    assert accuracy(method, separator.join(other), label) == (set(other) == set(truth))


WORDS = st.lists(st.sampled_from(["café", "Straße", "red", "cell", "猫", "细胞", "한국"]), min_size=1, max_size=4)


@given(WORDS, WORDS, st.sampled_from(["NFC", "NFD"]), st.sampled_from([" ", "  ", "\u3000", "\xa0", "\n"]))
def test_text_is_compared_after_normalisation(words, other, form, space):
    for method in ("default", "all_match"):
        answer = unicodedata.normalize(form, space.join(words).upper()).translate(FULL_WIDTH)
        assert accuracy(method, answer, " ".join(words)) == 1
        assert (accuracy(method, space.join(other), " ".join(words)) == 1) == (other == words)
