"""A question about an image, with a tool that crops the original image at its full resolution."""

import math
import random
from collections.abc import Mapping
from typing import Any

from vlm_grpo.config.episode_settings import ZOOM_CROPS, ZOOM_TOOL
from vlm_grpo.data.boxes import Box, boxes_in, has_area, with_square_brackets
from vlm_grpo.data.example import Media, Origin
from vlm_grpo.data.images import load_image
from vlm_grpo.envs import crops
from vlm_grpo.envs.actions import last_tagged
from vlm_grpo.envs.base import Chat, Environment, Step, configured, user_message
from vlm_grpo.envs.cpu_time import within_cpu_time
from vlm_grpo.envs.messages import from_chat
from vlm_grpo.rewards import maths
from vlm_grpo.rewards.catalog import METHODS, TAGGED
from vlm_grpo.rewards.extraction import after_reasoning, given_answers
from vlm_grpo.rewards.image_view import view_from
from vlm_grpo.rewards.reply import UNPARSED, Reply

_CALL = f'<tool_call>{{"name": "{ZOOM_TOOL}", "arguments": {{"bbox_2d": [x1, y1, x2, y2]}}}}</tool_call>'
_GRADING_SECONDS = 5.0


class Zoom(Environment):
    """The reward is the score of the row's method, plus `tool_bonus` for a correct answer after a crop."""

    def __init__(self, env_config: dict[str, Any], extras: dict[str, Any]) -> None:
        super().__init__(_checked(env_config), extras)
        self._view = view_from(extras["image_view"])
        self._grader = METHODS[extras["grading"]["method"]]
        self._targets = self._target_boxes()
        self._has_tool = self.env_config["crops"] != "none" and extras["max_turns"] > 1
        self._turns_left = extras["max_turns"]
        self._rng = random.Random(extras["seed"])
        self._regions: list[crops.Region] = []
        self._refused = 0
        self._parsed = self._right = False

    @classmethod
    def prepare(cls) -> None:
        maths.warm_up()

    def init(self, prompt: Chat) -> tuple[Chat, dict[str, Any]]:
        """Adds the instructions that the row's own prompt lacks."""
        messages = from_chat(prompt)
        media = (part for message in messages for part in message.parts if isinstance(part, Media))
        self._image = next(one for one in media if one.kind == "image")
        asked, lines = "".join(message.text for message in messages), []
        if self._has_tool and ZOOM_TOOL not in asked:
            width, height = self._view.extent(self._view.reply_frame)
            lines.append(
                f"To look closer at a part of the first image, end your reply with {_CALL} and wait for the "
                f"result. Its top left corner is (0, 0), and its bottom right corner is ({width}, {height})."
            )
        if self._grader.ideal == TAGGED and "<answer>" not in asked:
            lines.append("Give your final answer in <answer> </answer> tags.")
        content = prompt[-1]["content"]
        parts = [content] if isinstance(content, str) else content
        return [*prompt[:-1], {**prompt[-1], "content": [*parts, *(f"\n{line}" for line in lines)]}], {}

    def step(self, action: str) -> Step:
        self._turns_left -= 1
        if given_answers(action) or "<tool_call>" not in after_reasoning(action):
            return self._graded(action)
        if not (self._has_tool and self._turns_left):
            return self._refusal("The tool is not available. Give your final answer.")
        call = last_tagged(after_reasoning(action), "tool_call") or ""
        boxes = boxes_in(with_square_brackets(call))
        if ZOOM_TOOL not in call or len(boxes) != 1:
            return self._refusal(f"That call cannot be run. Write it as {_CALL}.")
        box = self._view.convert(boxes[0], self._view.reply_frame)
        if not (region := crops.region_of(box, self._view.size, self.env_config["min_crop_side"])):
            return self._refusal("That box has no area inside the image. It needs x2 > x1 and y2 > y1.")
        if self.env_config["crops"] == "random":
            region = crops.moved_at_random(region, self._view.size, self._rng)
        self._regions.append(region)
        # The image is decoded for each crop, so that waiting episodes do not each hold a large image in memory.
        original = load_image(self._image, Origin("", 0))
        return self._response(crops.cropped(original, region, self.env_config["max_crop_pixels"]))

    def get_metrics(self) -> Mapping[str, float]:
        metrics: dict[str, float] = {"success": self._right, "parsed": self._parsed}
        metrics |= {"crops": len(self._regions), "refused_calls": self._refused}
        if self._targets:
            covered = [max([0.0, *(crops.coverage(box, one) for one in self._regions)]) for box in self._targets]
            metrics["target_coverage"] = sum(covered) / len(covered)
        return metrics

    def _graded(self, action: str) -> Step:
        truth, syntax = self.extras["grading"]["answer"], self.extras["grading"]["box_syntax"]
        reply = Reply(action, truth, view=self._view, box_syntax=syntax, options={"max_response_length": 0})
        grade = within_cpu_time(_GRADING_SECONDS, lambda: self._grader.grade(reply), UNPARSED)
        self._parsed, self._right = (
            grade.parsed,
            grade.accuracy > 0.5 if self._grader.boxes else grade.accuracy >= 1,
        )
        bonus = self.env_config["tool_bonus"] if self._right and self._regions else 0.0
        return {"observations": [], "reward": grade.score + bonus, "done": True}

    def finish(self) -> float:
        """An episode without an answer scores as an empty answer, which is below 0 for some methods."""
        return self._graded("")["reward"]

    def _refusal(self, text: str) -> Step:
        self._refused += 1
        return self._response(text)

    def _response(self, result: Any) -> Step:
        last = "\nThis is your last turn: call no tool, and give your final answer." * (self._turns_left == 1)
        message = user_message("<tool_response>", result, f"</tool_response>{last}")
        return {"observations": [message], "reward": 0.0, "done": False}

    def _target_boxes(self) -> list[Box]:
        key = self.env_config["target_key"]
        if key is None:
            boxes = boxes_in(self.extras["grading"]["answer"]) if self._grader.boxes else []
        elif key not in self.extras:
            raise ValueError(f"target_key is {key!r}, but the row has no such field (write null for no target)")
        else:
            boxes = boxes_in(str(self.extras[key]))
            if self.extras[key] not in (None, []) and not (boxes and all(map(has_area, boxes))):
                raise ValueError(f"the field {key!r} must hold boxes [x1, y1, x2, y2] with x2 > x1 and y2 > y1")
        return [self._view.convert(box, self._view.label_frame) for box in boxes]


def _checked(env_config: Mapping[str, Any]) -> dict[str, Any]:
    config = configured(
        env_config, crops="chosen", tool_bonus=0.0, min_crop_side=56, max_crop_pixels=512 * 512, target_key=None
    )
    if config["crops"] not in ZOOM_CROPS:
        raise ValueError(f"crops must be one of {', '.join(ZOOM_CROPS)}")
    if type(config["tool_bonus"]) not in (int, float) or not math.isfinite(config["tool_bonus"]):
        raise ValueError("tool_bonus must be a number")
    for name in ("min_crop_side", "max_crop_pixels"):
        if type(config[name]) is not int or config[name] < 1:
            raise ValueError(f"{name} must be a positive whole number")
    if config["max_crop_pixels"] < config["min_crop_side"] ** 2:
        raise ValueError("max_crop_pixels is an area, and must be at least the square of min_crop_side")
    if not isinstance(config["target_key"], str | None):
        raise ValueError("target_key must be the name of a field")
    return config
