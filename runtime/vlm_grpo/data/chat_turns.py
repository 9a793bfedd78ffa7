"""The ways in which TRL and ms-swift write turns outside a list of messages."""

from typing import Any

from vlm_grpo.core.findings import excerpt
from vlm_grpo.data.example import Origin


def user_turn(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def is_assistant(turn: Any) -> bool:
    return isinstance(turn, dict) and usual_role(str(turn.get("role"))) == "assistant"


def usual_role(role: str) -> str:
    """Without this, a final turn of "Assistant" would put the answer into the prompt."""
    plain = role.strip().lower()
    return plain if plain in ("user", "assistant") else role


def history_turns(history: Any, origin: Origin) -> list[dict[str, Any]]:
    """ms-swift's `history`: the pairs of question and reply that come before `query`."""
    pairs = history or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        message = f"`history` is not a list of pairs: {excerpt(history)}."
        raise origin.error("bad-row", message, 'Write "history": [[QUESTION, REPLY], ...].')
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def reply_text(value: Any) -> str | None:
    """The text of a `completion` or a `response`. None if the value is not a reply."""
    if isinstance(value, list) and value and is_assistant(value[-1]):
        value = value[-1].get("content")
        if isinstance(value, list):
            texts = (part.get("text") if isinstance(part, dict) else part for part in value)
            value = "".join(text for text in texts if isinstance(text, str))
    elif isinstance(value, list) and value:
        value = value[0]  # of several responses, ms-swift takes the first
    return (
        str(value) if type(value) in (str, int, float) and value == value else None
    )  # pandas writes NaN for none
