"""Geometry problems with a tool, calc_score, that tells whether an answer is right."""

import json
from collections.abc import Mapping
from typing import Any

from vlm_grpo.envs.actions import last_tagged
from vlm_grpo.envs.base import Chat, Environment, Step, configured, user_message
from vlm_grpo.envs.cpu_time import within_cpu_time
from vlm_grpo.rewards import maths
from vlm_grpo.rewards.extraction import boxed_contents

TOOL = "calc_score"
_CALL = '<tool_call>{"name": "calc_score", "arguments": {"answer": "YOUR ANSWER"}}</tool_call>'
INSTRUCTIONS = (
    "Solve the geometry problem below. Reason step by step between <think> and </think>. "
    f"To learn whether an answer is right, end your reply with {_CALL} and wait for the result. "
    "Give your final answer as: Answer: \\boxed{YOUR ANSWER}\n\n"
)
_MAX_ANSWER_LENGTH = 512
_GRADING_SECONDS = 5.0  # CPU time, so that grades do not depend on the machine's load


class Geometry3k(Environment):
    def __init__(self, env_config: dict[str, Any], extras: dict[str, Any]) -> None:
        super().__init__(configured(env_config), extras)
        self._turns_left = extras["max_turns"]
        self._verdicts: list[bool] = []
        self._parsed = False

    @classmethod
    def prepare(cls) -> None:
        maths.warm_up()

    def init(self, prompt: Chat) -> tuple[Chat, dict[str, Any]]:
        """Add the instructions if the row does not mention the tool, as in the data set on the Hub."""
        parts = [part for message in prompt for part in _parts(message)]
        if any(TOOL in part.get("text", "") for part in parts):
            return prompt, {}
        last = _parts(prompt[-1])
        images, texts = ([part for part in last if (part["type"] == "text") == is_text] for is_text in (0, 1))
        return [*prompt[:-1], {**prompt[-1], "content": [*images, INSTRUCTIONS, *texts]}], {}

    def step(self, action: str) -> Step:
        self._turns_left -= 1
        call = _tool_call(action)
        answer = None if call is None else _answer_of(call)
        if call is None or (answer is None and not self._turns_left):
            boxes, lines = boxed_contents(action), action.strip().splitlines()
            self._parsed |= bool(boxes)
            return self._ending(self._attempt((boxes or lines or [""])[-1]))
        if answer is None:
            return self._feedback(f"That call cannot be run. Write it as {_CALL}.")
        self._parsed = True
        if (right := self._attempt(answer)) or not self._turns_left:
            return self._ending(right)
        return self._feedback(f"{TOOL} result: 0.0\nThe answer {answer[:80]} is wrong. Try another approach.")

    def get_metrics(self) -> Mapping[str, float]:
        first = any(self._verdicts[:1])
        return {"success": any(self._verdicts), "first_attempt_accuracy": first, "parsed": self._parsed}

    def _attempt(self, answer: str) -> bool:
        self._verdicts.append(_is_right(answer[:_MAX_ANSWER_LENGTH], str(self.extras["ground_truth"])))
        return self._verdicts[-1]

    def _ending(self, right: bool) -> Step:
        return {"observations": [], "reward": float(right), "done": True}

    def _feedback(self, text: str) -> Step:
        if self._turns_left == 1:
            text += " This is your last turn: call no tool, and end with Answer: \\boxed{YOUR ANSWER}"
        return {"observations": [user_message(text)], "reward": 0.0, "done": False}


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _object(value: Any) -> dict[str, Any] | None:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _tool_call(reply: str) -> dict[str, Any] | None:
    call = _object(last_tagged(reply, "tool_call"))
    return call and (_object(call.get("function")) or call)


def _answer_of(call: dict[str, Any]) -> str | None:
    answer = (_object(call.get("arguments")) or {}).get("answer")
    return (
        (str(answer).strip() or None) if call.get("name") == TOOL and type(answer) in (str, int, float) else None
    )


def _is_right(answer: str, truth: str) -> bool:
    """An answer that SymPy cannot evaluate in time, such as a tower of powers, counts as wrong."""
    return within_cpu_time(_GRADING_SECONDS, lambda: maths.same_answer(answer, truth), False)
