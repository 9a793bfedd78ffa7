"""Decides whether two texts state the same quantity. This can be slow, so it runs in a time-limited worker."""

import logging
import re
from decimal import Decimal

from vlm_grpo.rewards.extraction import boxed_contents
from vlm_grpo.rewards.notation import as_latex, formulas_and_words
from vlm_grpo.rewards.symbolic import as_float, same_formula
from vlm_grpo.rewards.units import is_code, is_unit, same_code, split_unit

NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?")

_FINAL = re.compile(r"(?i)(?:\banswer\b ?(?:is\b|:)|答案 ?[是为:])[ :*;]*")
_SUM = re.compile(r"\s*\d+(?:\s*(?:[-+*x]|\\times|\\cdot)\s*\d+)+\s*")
# Words and signs that negate the number next to them, or change its value.
_QUALIFIED = re.compile(
    r"(?i)(?:\bnot|n't|\bthan|\bat least|\bat most|!=|[<>]=?|\\[lgn]eq?|"
    r"\b(?:twice|minus|plus|over|under|(?:half|third|quarter|root|square|cube|reciprocal) of)|"
    r"不是|不为|不等于|不到|并非|而非|[大小多少高低]于|超过|[至最][少多])\s{0,3}-?[\d\\]|"
    r"\d ?(?:squared|cubed|factorial|dozen|plus|minus|and a (?:half|third|quarter)|or (?:more|less|fewer)|"
    r"halves|thirds|quarters|fifths|tenths|hundredths|is (?:wrong|incorrect)|below zero)\b|"
    r"\d ?\\[lc]?dots|\d (?:times|over|divided by) \w\b|"
    r"\d\D?(?:以[上下]|的(?:平方|立方|一半|倒数|相反数)|[半多]$|不对|是错)"
)
_LIST_WORDS = {"and", "or", ";", "和", "或", "或者", "与", "且"}
_COUNTED = re.compile(r"(?<=[\d}]) ?(?:square )?(?:units?|ways|points?|students?|digits?|edges?|个)$")
# Direction words are part of the value. A reply may omit them, but may not use different ones.
_DIRECTION = re.compile(
    r"(?ai)\b(north|south|east|west|left|right(?= ?$)|up|down|above|below|increas|decreas|gain|loss|profit|"
    r"(?:counter|anti)?-?clockwise|bc|ad)(?:e|ed|es|wards?)?\b|([东南西北左右]|[顺逆]时针|增加|减少|上升|下降)"
)
_VARIABLES = re.compile(r"(?<=\d)([A-Za-z]{4,}?)s?\b|\b([A-Z]{2,3})\|? ?=")
_DELIMITED = re.compile(r"\$([^$]{1,200})\$|\\\((.{1,200}?)\\\)")
_HEDGE = re.compile(r"(?i)\b(?:not|or|never|neither)\b|n't|[不非或]|还是")
_FLOAT_DIGITS = 15


def same_quantity(answer: str, truth: str) -> bool:
    claim = single_claim(answer, truth)
    if claim is None:
        return False
    truth = _label(truth)
    if _spelling(claim) == _spelling(truth):
        return bool(claim)
    if is_code(truth):
        return same_code(claim, truth)
    if words_disagree(claim, truth):
        return False
    (given, given_unit), (true, true_unit) = split_unit(claim), split_unit(truth)
    if given_unit and true_unit and given_unit != true_unit:
        return False
    # A missing unit is accepted. A percentage also matches its value divided by 100.
    return _same_value(given, true) or ("%" in (given_unit, true_unit) and _same_value(claim, truth))


def same_answer(answer: str, truth: str) -> bool:
    """For labels that are mathematics, a letter or a word."""
    return same_spelling(answer, truth) or same_quantity(answer, truth)


def same_spelling(answer: str, truth: str) -> bool:
    """Compares the usual spellings of a MATH answer, without algebra. A missing unit or left side is accepted."""
    claim, truth = single_claim(answer, truth), _label(truth)
    if claim is None:
        return False
    if "=" not in truth or ("=" not in claim and re.fullmatch(r"[A-Za-z] ?=[^=]+", truth)):
        claim, truth = claim.rpartition("=")[2], truth.rpartition("=")[2]
    (given, given_unit), (true, true_unit) = split_unit(claim.strip()), split_unit(truth.strip())
    given, true = (_spelling(_COUNTED.sub("", re.sub(r"^(?:an?|the) (?=\w)", "", side))) for side in (given, true))
    if not case_matters(true):
        given, true = given.casefold(), true.casefold()
    return given == true != "" and (given_unit == true_unit or not (given_unit and true_unit))


def case_matters(text: str) -> bool:
    """In a formula R and r are different variables, and mW and MW are different units."""
    return bool(re.search(r"[+^=\\]|(?i:\d ?m(?:[NJWVAΩB]|Hz|Pa)$)", text))


def stated_number(answer: str) -> float | None:
    """The one real number that an answer states."""
    claim = single_claim(answer, "0")
    formula = _formula(split_unit(claim)[0]).rpartition("=")[2].strip() if claim else ""
    if NUMBER.fullmatch(formula):
        return float(formula) if abs(float(formula)) < float("inf") else None
    return as_float(formula) if formula else None


def warm_up() -> None:
    """Loads SymPy and the LaTeX parser in advance, because that can take longer than a reply's time limit."""
    # math-verify warns that its signal-based time limit is off. Our time limit kills the process instead.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    same_quantity(r"\frac{1}{2}", "0.5")


def single_claim(answer: str, truth: str) -> str | None:
    """The part of the answer to grade, as LaTeX.

    Returns None if the answer offers more values than the label has, or qualifies its value, as in `less than 3`.
    """
    truth = _label(truth)
    marked = boxed_contents(answer)
    if not marked and not re.search(r"\d", truth) and not _HEDGE.search(answer):
        # If the label has no digit, only the math delimiters separate a formula from the words around it.
        spans = ["".join(span) for span in _DELIMITED.findall(answer)]
        marked = spans if len(spans) == 1 else []
    boxes = list(dict.fromkeys(map(as_latex, marked)))
    if len(boxes) > truth.count(",") + 1:
        return None
    claim = _FINAL.split(", ".join(boxes) or as_latex(answer))[-1].strip("* ").rstrip(". ")
    if _QUALIFIED.search(claim) and not _QUALIFIED.search(truth):
        return None
    max_values = max(1, len(formulas_and_words(truth)[0]), truth.count(",") + 1)
    return claim if len(set(formulas_and_words(claim)[0])) <= max_values else None


def _label(truth: str) -> str:
    return as_latex((boxed_contents(truth) or [truth])[-1])


def words_disagree(claim: str, truth: str) -> bool:
    """Whether directions or variables differ, as in `3 km east` and `3 km west`, or `AB = 5` and `CD = 5`."""

    def directions(text: str) -> set[str]:
        return {"".join(found).lower().replace("anti", "counter") for found in _DIRECTION.findall(text)}

    def variables(text: str) -> set[str]:
        return {"".join(sorted("".join(found))) for found in _VARIABLES.findall(text) if not is_unit(found[0])}

    pairs = [(read(claim), read(truth)) for read in (directions, variables)]
    return any(given and not true <= given for given, true in pairs)


def _spelling(text: str) -> str:
    """Removes spaces, except between digits, and adds the optional braces of square roots and fractions."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    return re.sub(r"\\sqrt(\w)", r"\\sqrt{\1}", re.sub(r"\\frac(\w)(\w)", r"\\frac{\1}{\2}", text))


def _formula(text: str) -> str:
    """Values joined by `and` or `or` form a set. If other words are between the values, their order matters."""
    formulas, words = formulas_and_words(text)
    if len(set(formulas)) < 2:
        return "".join(formulas[:1])
    return ", ".join(formulas) if _LIST_WORDS.issuperset(words) else f"({', '.join(formulas)})"


def _same_value(claim: str, truth: str) -> bool:
    given, true = (_formula(text).replace("°", r"^{\circ}") for text in (claim, truth))
    if not given or not true:
        return False
    if NUMBER.fullmatch(true):
        if NUMBER.fullmatch(given):
            return Decimal(given) == Decimal(true)
        if _SUM.fullmatch(given.rpartition("=")[2]):
            return False  # repeating the expression "2 + 3" is not an answer
        # A label that a program printed, such as 0.3333333333333333, is compared at float precision.
        is_float = "." in true and len(Decimal(true).normalize().as_tuple().digits) >= _FLOAT_DIGITS
        if is_float and "." not in given and as_float(given) == float(true):
            return True
    return same_formula(given, true)
