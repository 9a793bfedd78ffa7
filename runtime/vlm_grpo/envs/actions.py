"""Code that the maze and the Gymnasium wrapper share: one action and one frame per turn, and the format reward."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from vlm_grpo.envs.base import Chat, Environment, Step, user_message
from vlm_grpo.rewards.extraction import after_reasoning

_TAGS = ("observation", "justification", "action")
_TAGS_INSTRUCTION = (
    "In every reply, say what you see in <observation></observation>, why you act in "
    "<justification></justification>, and then give the action in <action></action>."
)
_PAIR_START = re.compile(r"""\(\s*(['"]?)([A-Za-z_]\w{0,40})\1\s*,""")
_MAX_PAIR_LENGTH, _MAX_PAIRS_TRIED = 500, 20


def last_tagged(text: str, tag: str) -> str | None:
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, content = before.rpartition(f"<{tag}>")
    return content.strip() if closed and opened else None


def action_word(text: str) -> str:
    """The content of the last action tag, in lower case."""
    return (last_tagged(text.lower(), "action") or "").strip("'\"`.* ")


def action_pair(text: str) -> tuple[str, Any] | None:
    """The last `('name', value)` pair. If the text has an action tag, only that tag is searched.

    Earlier pairs are often just options that the model considered.
    """
    text = last_tagged(text, "action") or after_reasoning(text)
    pairs, end = [], 0
    for start in list(_PAIR_START.finditer(text))[-_MAX_PAIRS_TRIED:]:
        if start.start() >= end and (rest := _until_closed(text[start.end() : start.end() + _MAX_PAIR_LENGTH])):
            end = start.end() + len(rest)
            pairs.append((start[2], rest.strip()))
    for name, written in reversed(pairs):
        if (value := written if written.isidentifier() else literal(written)) is not None:
            return name, value
    return None


def literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _until_closed(text: str) -> str:
    depth = 1
    for index, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if not depth:
            return text[:index]
    return ""


class FrameGame(Environment):
    """An environment that shows a frame and reads one action per turn.

    The reward is (1 - format_weight) * task reward + format_weight * fraction of turns that have all tags.
    """

    task = ""
    how_to_act = ""

    def __init__(self, env_config: dict[str, Any], extras: dict[str, Any]) -> None:
        super().__init__(env_config, extras)
        self._format_weight = env_config["format_weight"]
        if type(self._format_weight) not in (int, float) or not 0 <= self._format_weight <= 1:
            raise ValueError("format_weight must be a number from 0 to 1")
        self._turns = self._parsed = self._well_formed = 0
        self.success = False

    def frame(self) -> Any:
        raise NotImplementedError

    def read_action(self, reply: str) -> Any:
        """The action in the reply, or None if the reply has no valid action."""
        raise NotImplementedError

    def act(self, action: Any) -> tuple[str, float, bool]:
        """Apply the action. Returns the feedback for the model, the reward, and whether the episode is over."""
        raise NotImplementedError

    def init(self, prompt: Chat) -> tuple[Chat, dict[str, Any]]:
        lines = [self.task, self.how_to_act, _TAGS_INSTRUCTION if self._format_weight else ""]
        text = "\n".join([*filter(None, lines), f"You have {self.extras['max_turns']} turns."])
        system = [message for message in prompt if message["role"] == "system"]
        return [*system, user_message(self.frame(), text)], {}

    def step(self, action: str) -> Step:
        chosen = self.read_action(action)
        self._turns += 1
        self._parsed += chosen is not None
        self._well_formed += all(last_tagged(action, tag) for tag in _TAGS)
        no_action = (f"Your reply has no valid action. {self.how_to_act}", 0.0, False)
        feedback, reward, done = no_action if chosen is None else self.act(chosen)
        reward = (1 - self._format_weight) * reward + (self.finish() if done else 0.0)
        observations = [] if done else [user_message(self.frame(), feedback)]
        return {"observations": observations, "reward": reward, "done": done}

    def finish(self) -> float:
        return self._format_weight * self._well_formed / max(1, self._turns)

    def get_metrics(self) -> Mapping[str, float]:
        turns = max(1, self._turns)
        formats = {"format": self._well_formed / turns} if self._format_weight else {}
        return {"success": self.success, "parsed": self._parsed / turns, **formats}
