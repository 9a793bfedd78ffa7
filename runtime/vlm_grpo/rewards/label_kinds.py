"""Classifies a label by its kind of answer, and names the reward method that suits each kind."""

import re
from enum import Enum

from vlm_grpo.data.boxes import LIST_BOX
from vlm_grpo.rewards.extraction import clean, labelled_choice, listed_letters
from vlm_grpo.rewards.text import is_formula, is_yes_or_no

_DECIMAL = re.compile(r"-?(\d*)\.(\d+?)0*")
_COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4, "一": 1, "两": 2, "二": 2, "三": 3, "四": 4}
_ASKED_DECIMALS = re.compile(rf"(?ai)\b({'|'.join(_COUNTS)}|\d{{1,2}})[ -]decimal|([一两二三四\d]) ?位小数")
_LISTS_OPTIONS = re.compile(r"(?a)\bB[.):、：．]")
# A number that exceeds both limits, for decimals and significant digits, is taken to be unrounded program output.
_MAX_ROUNDED_DECIMALS, _MAX_ROUNDED_DIGITS = 4, 6
_SHORT_WORDS, _SHORT_BYTES = 4, 40


class LabelKind(Enum):
    BOX = ("boxes", "iou")
    BOX_LIST = ("lists of boxes", "odLength")
    CLICK_TARGET = ("boxes to click in", "point")
    TIME_SPAN = ("time spans", "temporal_iou")
    YES_NO = ("yes or no", "yes_no")
    LETTER = ("choice letters", "mcq")
    LETTERS = ("sets of letters", "mcq")
    UNROUNDED = ("unrounded numbers", "numeric")
    MATHS = ("numbers or formulas", "math")
    SHORT_TEXT = ("short texts", "all_match")
    LONG_TEXT = ("long texts", "llm")
    JSON = ("JSON objects or lists", None)

    def __init__(self, description: str, method: str | None) -> None:
        self.description, self.method = description, method


def kind_of(label: str, question: str = "") -> LabelKind:
    cleaned = clean(label)
    if "bbox_2d" in label:
        return LabelKind.BOX_LIST
    if LIST_BOX.fullmatch(label):
        return LabelKind.BOX
    if label.startswith(('["', '{"', "[{")):
        return LabelKind.JSON
    if is_yes_or_no(cleaned):
        return LabelKind.YES_NO
    # If the question lists no options, AB may be a line segment or a blood group.
    if listed_letters(label, joined=bool(_LISTS_OPTIONS.search(question))):
        return LabelKind.LETTERS
    if labelled_choice(label):
        return LabelKind.LETTER
    if _is_unrounded(cleaned, question):
        return LabelKind.UNROUNDED
    if is_formula(cleaned):
        return LabelKind.MATHS
    is_short = len(cleaned.split()) <= _SHORT_WORDS and len(cleaned.encode()) <= _SHORT_BYTES
    return LabelKind.SHORT_TEXT if is_short else LabelKind.LONG_TEXT


def asked_decimals(question: str) -> int | None:
    """The number of decimals that the question asks for, as in `with two decimals` or `保留两位小数`."""
    if not (match := _ASKED_DECIMALS.search(question)):
        return None
    count = (match[1] or match[2]).lower()
    return _COUNTS.get(count) or int(count)


def _is_unrounded(label: str, question: str) -> bool:
    if not (number := _DECIMAL.fullmatch(label)):
        return False
    decimals = len(number[2].rstrip("0"))
    if (asked := asked_decimals(question)) is not None:
        return decimals > asked
    return decimals > _MAX_ROUNDED_DECIMALS and len((number[1] + number[2]).lstrip("0")) > _MAX_ROUNDED_DIGITS
