"""VLM-R1's rewards for answers in words, letters and numbers."""

import re

from rapidfuzz.distance import Indel

from vlm_grpo.rewards.extraction import choice_letter, clean, first_answer, labelled_choice, last_answer
from vlm_grpo.rewards.maths import same_answer, same_quantity
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply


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
    """`No, it is absent` is no. `I do not know` and `yes or no` are neither."""
    words = re.findall(r"\b(?:yes|no)\b", text := text.lower())
    opens_with_verdict = re.match(r"\W*(?:yes|no)\b[,.!:;]\s*(?!\W*(?:yes|no|or|maybe)\b)", text)
    if not words or re.search(r"\bno (?:idea|clue|way to)\b", text):
        return None
    # "Yes, there is no doubt" has both words and one verdict.
    settled = len(set(words)) == 1 or (
        opens_with_verdict and words[0] == "yes" and not re.search(r"\bno\b(?! \w)", text)
    )
    return words[0] if settled else None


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
        return Grade(float(chosen == letter)) if chosen else UNPARSED
    if re.search(r"[\d\\]", truth):
        if _is_quantity(reply.truth):
            return Grade(float(same_quantity(answer, reply.truth)), parsed=bool(re.search(r"[\d\\]", answer)))
        if re.findall(r"\d+", cleaned) != re.findall(r"\d+", truth):
            return Grade(0.0)  # "gate 12" is no nearer to "gate 13" than to any other gate
    return Grade(Indel.normalized_similarity(cleaned, truth))


def _is_quantity(truth: str) -> bool:
    """A formula, or a number with a unit of at most two words."""
    words = re.findall(r"(?<![\\A-Za-z{])(?!sqrt|pi\b)[A-Za-z]{3,}", truth)
    return not words or (len(words) <= 2 and bool(re.match(r"[-+$\\.\d]", truth)))
