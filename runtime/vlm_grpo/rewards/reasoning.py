"""The example rewards of EasyR1 and XTuner."""

import re
from decimal import Decimal

from vlm_grpo.rewards.extraction import after_reasoning, boxed_contents, first_answer, normalise_unicode
from vlm_grpo.rewards.maths import same_answer, same_spelling
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply
from vlm_grpo.rewards.shaping import overlong_penalty
from vlm_grpo.rewards.text import think_answer_format

_TAIL = 300  # DAPO and GSM8K look for the answer in this many characters at the end of the reply
_GSM8K_NUMBER = r"-?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?"
# Text after a number that makes the number part of another value, or one of several alternatives.
_CONTINUED = r" or | ?或|[.,]?[0-9]| ?[-+*/^×] ?[0-9{(]| [0-9]|[eE]-?[0-9]| ?(?:thousand|[mb]illion|万|亿)"


def geo3k(reply: Reply) -> Grade:
    boxes = boxed_contents(reply.text)
    well_formed = reply.text.startswith("<think>") and bool(boxed_contents(reply.text.partition("</think>")[2]))
    hedged = (
        re.search(r"\}\W{0,9}(?:or|或者?|还是)\W{0,9}boxed", after_reasoning(reply.text))
        and len(set(boxes[-2:])) > 1
    )
    right = bool(boxes) and not hedged and same_answer(boxes[-1], reply.truth)
    return _blend(right, well_formed, reply.options.get("format_weight", 0.1), parsed=bool(boxes))


def easyr1_math(reply: Reply) -> Grade:
    """Like geo3k, but ignores spaces inside tags."""
    text = "".join(piece.strip() for piece in re.split(r"([<>/])", reply.text))
    return geo3k(Reply(text, reply.truth, options=reply.options))


def r1v(reply: Reply) -> Grade:
    answer = first_answer(reply.text)
    well_formed = think_answer_format(reply).parsed
    return _blend(
        same_answer(answer, reply.truth), well_formed, reply.options.get("format_weight", 0.5), bool(answer)
    )


def android_gui(reply: Reply) -> Grade:
    answer = normalise_unicode(after_reasoning(reply.text))
    choice = re.search(r"(?<![\d.])([012])(\.?\d|\W{0,3}(?:or|或者?|还是)\W{0,3}[012])?", answer)
    return Grade(float(choice[1] == reply.truth)) if choice and not choice[2] else UNPARSED


def dapo(reply: Reply) -> Grade:
    tail = normalise_unicode(reply.text[-_TAIL:]).replace("</answer>", "")
    lines = re.findall(r"(?i)(?:answer|答案)\**\s*:\**\s*([^\n]+)", tail) or boxed_contents(tail)
    right = bool(lines) and same_spelling(lines[-1], reply.truth)
    options = reply.options
    overlong = overlong_penalty(
        reply.num_tokens, options["max_response_length"], options.get("overlong_buffer_length", 0)
    )
    overlong = max(-1.0, overlong)
    score = (1.0 if right else -1.0) + options.get("overlong_penalty_factor", 1.0) * overlong
    return Grade(
        score, bool(lines), {"accuracy": float(right), "accuracy_normalized": float(right), "overlong": overlong}
    )


def gsm8k_number(truth: str) -> Decimal | None:
    """A label is the number, or the data set's worked solution that ends in `#### number`."""
    number = normalise_unicode(truth).rpartition("####")[2].strip()
    return Decimal(number.replace(",", "")) if re.fullmatch(_GSM8K_NUMBER, number) else None


def gsm8k(reply: Reply) -> Grade:
    numbers = re.findall(f"#### ({_GSM8K_NUMBER})({_CONTINUED})?", normalise_unicode(reply.text[-_TAIL:]))
    if not numbers or numbers[-1][1]:
        return Grade(0.0, False, {"accuracy": 0.0})
    right = gsm8k_number(numbers[-1][0]) == gsm8k_number(reply.truth)
    return Grade(1.0 if right else reply.options.get("format_score", 0.0), parts={"accuracy": float(right)})


def _blend(right: bool, well_formed: bool, format_weight: float, parsed: bool) -> Grade:
    score = (1 - format_weight) * right + format_weight * well_formed
    return Grade(score, parsed, {"accuracy": float(right), "format": float(well_formed)})
