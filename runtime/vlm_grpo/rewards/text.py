"""VLM-R1's rewards for answers in words, letters and numbers."""

import re

from rapidfuzz import fuzz
from rapidfuzz.distance import Indel, LCSseq

from vlm_grpo.rewards.extraction import (
    HAN,
    choice_letter,
    chosen_letters,
    clean,
    comparable,
    first_answer,
    labelled_choice,
    last_answer,
    listed_letters,
    normalise_unicode,
    offers_alternatives,
)
from vlm_grpo.rewards.maths import case_matters, same_answer, same_quantity, stated_number, words_disagree
from vlm_grpo.rewards.notation import spelled_number
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply

_REFUSAL = re.compile(
    r"\b(?:cannot|can't|unable|unsure|not sure|not? (?:idea|clue|way|one can|information|know))\b"
)
_CHINESE_REFUSAL = re.compile("不知道|不确定|不清楚|无法|不能确定|没有?办法|没有足够|有没有")
_YES, _NO = "是的?|对的?|有的?|正确", "否|不|不是的?|不对|没有|错误?|不正确"
# These words are a verdict only as a separate clause. Inside a sentence, 是 is just a verb.
_CHINESE_VERDICT = re.compile(f"(?<![{HAN}])(?:答案[是为]?)?(?:({_YES})|{_NO})(?![{HAN}])")
_BARE_VERDICT = re.compile(f"yes|no|true|false|{_YES}|{_NO}")
_NEGATION = re.compile(r"\b(?:not|no|never)\b|n't|不是|并非|没有")
# A digit, a LaTeX command, or an operator between variables. A slash does not count, because of "n/a".
_MATHS = re.compile(r"[\d\\π]|\b[a-z]\)? ?[-+*^=] ?\(?[a-z]\b")
_SHORT_ANSWER_WORDS = 6
_FORMAT_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
TOLERANCE = 0.05  # the tolerance of ChartQA's relaxed accuracy


def think_answer_format(reply: Reply) -> Grade:
    text = reply.text
    matches = text.startswith("<think>") and text.endswith("</answer>") and re.search(r"</think>\s*<answer>", text)
    return Grade(1.0) if matches else UNPARSED


def graded_format(reply: Reply) -> Grade:
    """Without the complete form, each tag that occurs exactly once and in the right order earns a fifth."""
    if (complete := think_answer_format(reply)).parsed:
        return complete
    single = sorted((tag for tag in _FORMAT_TAGS if reply.text.count(tag) == 1), key=reply.text.find)
    return Grade(LCSseq.similarity(single, _FORMAT_TAGS) / (len(_FORMAT_TAGS) + 1), parsed=False)


def exact_match(reply: Reply) -> Grade:
    answer = clean(reply.text)
    return Grade(float(answer == clean(reply.truth))) if answer else UNPARSED


def is_choice(truth: str) -> bool:
    return bool(listed_letters(truth, joined=True) or choice_letter(truth))


def multiple_choice(reply: Reply) -> Grade:
    if letters := listed_letters(reply.truth, joined=True):
        chosen = chosen_letters(first_answer(reply.text))
        return Grade(float(set(chosen) == set(letters.upper()))) if chosen else UNPARSED
    letter = choice_letter(first_answer(reply.text))
    return Grade(float(letter == choice_letter(reply.truth))) if letter else UNPARSED


def stated_yes_or_no(text: str) -> str | None:
    """`No, it is absent` is no. `I do not know`, `no way to tell` and `yes or no` are neither."""
    text = _in_english(comparable(text))
    text = {"true": "yes", "false": "no"}.get(text.strip("*. "), text)
    words = re.findall(r"\b(?:yes|no)\b", text)
    opening = re.match(r"\W*(yes\b|no(?=[,.!:;]|\W*$))", text)
    if not opening:
        return words[0] if len(set(words)) == 1 and not _REFUSAL.search(text) else None
    # "Yes, there is no doubt" has both words and one verdict.
    contradiction = r"\bno\b(?! \w)" if opening[1] == "yes" else r"\byes\b"
    return None if re.search(contradiction, text) else opening[1]


def _in_english(text: str) -> str:
    """Translates the Chinese words that affect a yes/no verdict. Other Chinese text becomes a neutral word."""
    text = re.sub("或者?|还是", " or ", _CHINESE_REFUSAL.sub(" cannot say ", text))
    text = _CHINESE_VERDICT.sub(lambda match: "yes" if match[1] else "no", text)
    return re.sub(f"[{HAN}]+", " word ", re.sub(f"没有(?=[{HAN}])", " no word ", text)).replace("  ", " ")


def is_yes_or_no(truth: str) -> bool:
    return bool(_BARE_VERDICT.fullmatch(clean(truth)))


def yes_or_no(reply: Reply) -> Grade:
    stated = stated_yes_or_no(first_answer(reply.text))
    return Grade(float(stated == stated_yes_or_no(reply.truth))) if stated else UNPARSED


def mathematics(reply: Reply) -> Grade:
    if not (cleaned := clean(reply.text)):
        return UNPARSED
    is_same_text = cleaned == clean(reply.truth) and not case_matters(cleaned)
    return Grade(float(is_same_text or same_answer(last_answer(reply.text), reply.truth)))


def numeric(reply: Reply) -> Grade:
    """For measurements and ratings, which a reply cannot match exactly. A closer answer gets a higher score."""
    given, true = stated_number(last_answer(reply.text)), float(clean(reply.truth))
    if given is None:
        return Grade(0.0, False, {"accuracy": 0.0})
    error = abs(given - true) / (abs(true) or 1.0)
    return Grade(
        max(0.0, 1 - error), parts={"accuracy": float(error <= reply.options.get("tolerance", TOLERANCE))}
    )


def by_label_kind(reply: Reply) -> Grade:
    """The `default` method: the kind of label decides how the answer is compared with it."""
    answer, cleaned, truth = last_answer(reply.text), clean(reply.text), clean(reply.truth)
    if not cleaned:
        return UNPARSED
    if cleaned == truth and not (case_matters(truth) and _is_quantity(truth)):
        return Grade(1.0)
    if is_yes_or_no(truth):
        stated = stated_yes_or_no(answer)
        return Grade(float(stated == stated_yes_or_no(truth))) if stated else UNPARSED
    if letters := listed_letters(reply.truth):
        return _same_letters(chosen_letters(answer), letters.upper())
    if letter := labelled_choice(reply.truth):
        chosen = choice_letter(answer)
        return (
            Grade(float(chosen == letter and not _option_text_differs(answer, reply.truth)))
            if chosen
            else UNPARSED
        )
    if is_formula(truth):
        right = same_quantity(answer, reply.truth)
        return Grade(float(right), parsed=right or bool(_MATHS.search(cleaned)))
    if _MATHS.search(truth) and (_numbers(cleaned) != _numbers(truth) or words_disagree(cleaned, truth)):
        return Grade(0.0)  # "gate 13" gets no partial credit for looking like "gate 12"
    if (number := spelled_number(truth)) and (cleaned.isdigit() or spelled_number(cleaned)):
        return Grade(float(same_quantity(answer, number)))
    is_denial = bool(_NEGATION.search(cleaned)) and not _NEGATION.search(truth)
    if _count_words(cleaned) <= _SHORT_ANSWER_WORDS and (is_denial or offers_alternatives(cleaned, truth)):
        return Grade(0.0)
    return Grade(Indel.normalized_similarity(cleaned, truth))


def _same_letters(chosen: str | None, letters: str) -> Grade:
    """A label in alphabetical order is compared as a set. A label in any other order is compared as a ranking."""
    if not chosen:
        return UNPARSED
    return Grade(float(letters == ("".join(sorted(chosen)) if list(letters) == sorted(letters) else chosen)))


def _numbers(text: str) -> list[str]:
    return re.findall(r"(?:(?<![a-z\d])-)?\d+(?:\.\d+)?", text)


def _count_words(text: str) -> int:
    """Two Chinese characters count as one."""
    return len(re.findall(rf"[{HAN}]{{1,2}}|[^\s{HAN}]+", text))


def _option_text_differs(answer: str, truth: str) -> bool:
    """Whether the letter is followed by different text. `E. faecalis` is not the choice `E. coli`."""
    given, true = (re.fullmatch(r"[A-Z]\. (.+)", normalise_unicode(text)) for text in (answer, truth))
    return bool(given and true and fuzz.partial_ratio(given[1].lower(), true[1].lower()) < 80)


def is_formula(truth: str) -> bool:
    """Whether `default` compares this cleaned label by value."""
    return bool(_MATHS.search(truth)) and _is_quantity(truth)


def _is_quantity(truth: str) -> bool:
    """A formula, or a number with a unit of at most two words."""
    words = re.findall(r"(?<![\\A-Za-z{])(?!sqrt|pi\b)[A-Za-z]{3,}", truth)
    words += re.findall(f"[{HAN}]{{1,2}}", truth)
    return not words or (len(words) <= 2 and bool(re.match(r"[-+$\\.\d]", truth)))
