"""The reward for temporal grounding: the IoU of the reply's time span with the label's."""

import re

from vlm_grpo.rewards.extraction import after_reasoning, given_answers, normalise_unicode, offers_alternatives
from vlm_grpo.rewards.reply import Grade, Reply

Span = tuple[float, float]  # start and end, in seconds

_MIN_CORRECT_IOU = 0.5  # the threshold of the usual figure R@0.5
# Seconds, MM:SS or HH:MM:SS. A digit that is part of a name, as in t1, is not a time.
_TIME = re.compile(
    r"(?<![A-Za-z_0-9.])(?<![0-9]:)(?:[0-9]{1,9}(?::[0-5][0-9]){0,2}(?:\.[0-9]+)?|\.[0-9]+)(?![0-9])"
)
_OTHER_UNIT = re.compile(
    r"(?i)[0-9] ?(?:(?:ms|m|h|min(?:ute)?s?|hours?|milliseconds?)\b|[%分帧]|小时|毫秒)|\bframes?\b"
)
_NEGATIVE_START = re.compile(r"[^0-9]*-\.?[0-9]")
_END_FIRST = re.compile(r"(?i)[^0-9]*?\bend\w{0,9}[\"']? ?[:=]")


def span_in(text: str) -> Span | None:
    """The span, if the text has exactly two times and the end is after the start."""
    text = normalise_unicode(text)
    times = _TIME.findall(text)
    if len(times) != 2 or offers_alternatives(text) or _OTHER_UNIT.search(text) or _NEGATIVE_START.match(text):
        return None
    start, end = map(_seconds, times[::-1] if _END_FIRST.match(text) else times)
    return (start, end) if end > start else None


def temporal_iou(reply: Reply) -> Grade:
    spans = {span_in(answer) for answer in given_answers(reply.text) or [after_reasoning(reply.text)]}
    given, true = spans.pop() if len(spans) == 1 else None, span_in(reply.truth)
    if not (given and true):
        return Grade(0.0, False, {"accuracy": 0.0})
    shared = max(0.0, min(given[1], true[1]) - max(given[0], true[0]))
    overlap = round(shared / (max(given[1], true[1]) - min(given[0], true[0])), 12)
    return Grade(overlap, parts={"accuracy": float(overlap >= _MIN_CORRECT_IOU)})


def _seconds(time: str) -> float:
    return sum(float(part) * 60**place for place, part in enumerate(reversed(time.split(":"))))
