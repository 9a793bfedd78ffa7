"""Rewards that depend on a reply's length, and on how much the reply repeats itself."""

import math
import re
from typing import Any

from vlm_grpo.data.boxes import fenced_blocks
from vlm_grpo.rewards.extraction import HAN
from vlm_grpo.rewards.reply import Grade, Reply

_COSINE_TOKENS = 1024
_MIN_CORRECT_ACCURACY = 0.7
_NGRAM = 6


def cosine_length(accuracy: float, num_tokens: int) -> float:
    """Short right answers score best, and short wrong ones worst."""
    cosine = math.cos(math.pi * min(num_tokens, _COSINE_TOKENS) / _COSINE_TOKENS)
    return 0.75 + 0.25 * cosine if accuracy >= _MIN_CORRECT_ACCURACY else -0.25 - 0.25 * cosine


def overlong_penalty(num_tokens: int, limit: int, buffer: int) -> float:
    """DAPO's penalty: 0 up to `buffer` tokens before the limit, then falling linearly to -1 at the limit."""
    return min(0.0, (limit - buffer - num_tokens) / buffer) if buffer else 0.0


def repetition(reply: Reply) -> Grade:
    items: list[Any] = _listed_boxes(reply.text)
    if not items:
        words = re.findall(rf"[{HAN}]{{1,2}}|[^\s{HAN}]+", reply.text.lower())  # Chinese has no spaces
        items = [tuple(words[start : start + _NGRAM]) for start in range(len(words) - _NGRAM + 1)]
    return Grade(len(set(items)) / len(items) - 1 if items else 0.0)


def _listed_boxes(text: str) -> list[str]:
    """A reply that loops is usually cut off in the middle of its list, so the JSON is repaired first."""
    if "bbox_2d" not in text:
        return []
    import json_repair

    try:
        listed = json_repair.loads((fenced_blocks(text) or [text[max(0, text.find("[")) :]])[0])
    except (ValueError, RecursionError):
        return []  # the JSON cannot be repaired, so the caller counts repeated words instead
    items = listed if isinstance(listed, list) else []
    return [
        repr((item["bbox_2d"], item.get("label")))
        for item in items
        if isinstance(item, dict) and "bbox_2d" in item
    ]
