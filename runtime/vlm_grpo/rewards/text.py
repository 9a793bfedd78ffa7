"""VLM-R1's rewards for answers in words, letters and numbers."""

import re

from rapidfuzz import fuzz
from rapidfuzz.distance import Indel

from vlm_grpo.rewards.extraction import (
    choice_letter,
    clean,
    first_answer,
    labelled_choice,
    last_answer,
    offers_alternatives,
)
from vlm_grpo.rewards.maths import same_answer, same_quantity
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply

_REFUSAL = re.compile(
    r"\b(?:cannot|can't|unable|unsure|not sure|not? (?:idea|clue|way|one can|information|know))\b"
)
_SHORT_ANSWER_WORDS = 6


def think_answer_format(reply: Reply) -> Grade:
    text = reply.text
    matches = text.startswith("<think>") and text.endswith("</answer>") and re.search(r"</think>\s*<answer>", text)
    return Grade(1.0) if matches else UNPARSED


def exact_match(reply: Reply) -> Grade:
    answer = clean(reply.text)
    return Grade(float(answer == clean(reply.truth))) if answer else UNPARSED


def multiple_choice(reply: Reply) -> Grade:
    letter = choice_letter(first_answer(reply.text))
    return Grade(float(letter == choice_letter(reply.truth))) if letter else UNPARSED


def stated_yes_or_no(text: str) -> str | None:
    """`No, it is absent` is no. `I do not know`, `no way to tell` and `yes or no` are neither."""
    text = {"true": "yes", "false": "no"}.get(text.lower(), text.lower())
    words = re.findall(r"\b(?:yes|no)\b", text)
    opening = re.match(r"\W*(yes\b|no(?=[,.!:;]|\W*$))", text)
    if not opening:
        return words[0] if len(set(words)) == 1 and not _REFUSAL.search(text) else None
    # "Yes, there is no doubt" has both words and one verdict.
    contradiction = r"\bno\b(?! \w)" if opening[1] == "yes" else r"\byes\b"
    return None if re.search(contradiction, text) else opening[1]


def yes_or_no(reply: Reply) -> Grade:
    stated = stated_yes_or_no(first_answer(reply.text))
    return Grade(float(stated == stated_yes_or_no(reply.truth))) if stated else UNPARSED


def mathematics(reply: Reply) -> Grade:
    if not (cleaned := clean(reply.text)):
        return UNPARSED
    return Grade(float(cleaned == clean(reply.truth) or same_answer(last_answer(reply.text), reply.truth)))


def best_fitting(reply: Reply) -> Grade:
    """The `default` method: the truth's own shape decides how it is compared."""
    answer, cleaned, truth = last_answer(reply.text), clean(reply.text), clean(reply.truth)
    if not cleaned:
        return UNPARSED
    if cleaned == truth:
        return Grade(1.0)
    if letter := labelled_choice(reply.truth):
        chosen = choice_letter(answer)
        return Grade(float(chosen == letter and not _names_another(answer, reply.truth))) if chosen else UNPARSED
    if re.search(r"[\d\\]", truth):
        if _is_quantity(reply.truth):
            return Grade(float(same_quantity(answer, reply.truth)), parsed=bool(re.search(r"[\d\\]", answer)))
        if re.findall(r"\d+", cleaned) != re.findall(r"\d+", truth):
            return Grade(0.0)  # "gate 12" is no nearer to "gate 13" than to any other gate
    if len(cleaned.split()) <= _SHORT_ANSWER_WORDS and offers_alternatives(cleaned, truth):
        return Grade(0.0)
    return Grade(Indel.normalized_similarity(cleaned, truth))


def _names_another(answer: str, truth: str) -> bool:
    """`E. faecalis` shares its letter with `E. coli`, and is not that choice."""
    given, true = (re.fullmatch(r"[A-Z]\. (.+)", text) for text in (answer, truth))
    return bool(given and true and fuzz.partial_ratio(given[1].lower(), true[1].lower()) < 80)


def _is_quantity(truth: str) -> bool:
    """A formula, or a number with a unit of at most two words."""
    words = re.findall(r"(?<![\\A-Za-z{])(?!sqrt|pi\b)[A-Za-z]{3,}", truth)
    return not words or (len(words) <= 2 and bool(re.match(r"[-+$\\.\d]", truth)))
