"""Wraps any Gymnasium environment that renders frames.

VisGym environments provide their own prompts, and take actions as text.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vlm_grpo.envs.actions import FrameGame, action_pair, action_word, last_tagged, literal
from vlm_grpo.envs.base import Chat, configured

_ARRAYS = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)
_END_WITH = "End your reply with <action>{0}</action>, where {0} is {1}."


class Gymnasium(FrameGame):
    default_id: str | None = None

    def __init__(self, env_config: dict[str, Any], extras: dict[str, Any]) -> None:
        defaults: dict[str, Any] = {"id": None, "kwargs": {}, "task": None, "actions": {}, "success_return": None}
        super().__init__(configured(env_config, **defaults, format_weight=0.0), extras)
        self._game: Any = None
        self._return = 0.0
        actions = self.env_config["actions"]
        named = actions if isinstance(actions, dict) else {word: index for index, word in enumerate(actions)}
        self._words = {word.lower(): action for word, action in named.items()}

    def init(self, prompt: Chat) -> tuple[Chat, dict[str, Any]]:
        self._game = game = _make(self._id(), {**self.env_config["kwargs"], **self._row_kwargs()})
        game.reset(seed=self.extras["seed"])
        self._takes_text = hasattr(game.unwrapped, "get_prompt")
        own_task = (
            game.unwrapped.get_prompt() if self._takes_text else f"Play {game.spec.id}, shown in the picture."
        )
        self.task, self.how_to_act = self.env_config["task"] or own_task, self._describe_actions()
        return super().init(prompt)

    def frame(self) -> Any:
        frame = self._game.render()
        if not isinstance(frame, np.ndarray):
            raise ValueError(f"{self._game.spec.id} renders no frames in the mode rgb_array")
        return frame

    def read_action(self, reply: str) -> Any:
        if self._words:
            action = self._words.get(action_word(reply))
            return action if self._takes_text or action is None else self._in_space(action)
        if self._takes_text:
            return repr(pair) if (pair := action_pair(reply)) else None
        written = last_tagged(reply, "action") or ""
        return self._in_space(written if isinstance(self._game.action_space, spaces.Text) else literal(written))

    def act(self, action: Any) -> tuple[str, float, bool]:
        _, reward, terminated, truncated, info = self._game.step(action)
        self._return += float(reward)
        thresholds = (self.env_config["success_return"], self._game.spec.reward_threshold, 1.0)
        self.success = bool(info.get("is_success", self._return >= next(t for t in thresholds if t is not None)))
        return str(info.get("env_feedback") or f"Reward: {reward:g}."), float(reward), terminated or truncated

    def close(self) -> None:
        if self._game is not None:
            self._game.close()

    def _id(self) -> str:
        row_id = self.extras.get("visgym_env_id")
        if row_id and ":" in row_id:
            raise ValueError("a row may not name a module to import; put MODULE:ID in env_config's id")
        if not (name := row_id or self.env_config["id"] or self.default_id):
            raise ValueError("""no environment is named; pass --env_config '{"id": "FrozenLake-v1"}'""")
        return name

    def _row_kwargs(self) -> dict[str, Any]:
        # Parquet stores the keys of all rows in every row, and fills the missing values with nulls.
        return {key: one for key, one in (self.extras.get("visgym_kwargs") or {}).items() if one is not None}

    def _describe_actions(self) -> str:
        space = self._game.action_space
        if self._words:
            for word, action in self._words.items():
                if not self._takes_text and self._in_space(action) is None:
                    raise ValueError(f"the action {word} is {action!r}, which is not in {space}")
            return _END_WITH.format("WORD", f"one of {', '.join(self._words)}")
        if self._takes_text:
            return "End your reply with one action, as ('name', value)."
        if isinstance(space, spaces.Discrete):
            return _END_WITH.format("N", f"a number from {space.start} to {space.start + space.n - 1}")
        if isinstance(space, _ARRAYS):
            return _END_WITH.format("LIST", f"a list of numbers in {space}")
        if isinstance(space, spaces.Text):
            return _END_WITH.format("TEXT", "your action")
        raise ValueError(f"actions in {space} cannot be written as text; name them in env_config's actions")

    def _in_space(self, action: Any) -> Any:
        space = self._game.action_space
        try:
            if isinstance(space, _ARRAYS):
                action = np.asarray(action, dtype=space.dtype).reshape(space.shape)
            return action if space.contains(action) else None
        except (ValueError, TypeError, OverflowError):
            return None


class VisGym(Gymnasium):
    """The environment name and the default id that SkyRL's rows use."""

    default_id = "maze_2d/easy"


def _make(name: str, kwargs: dict[str, Any]) -> Any:
    try:
        return gymnasium.make(name, **{"render_mode": "rgb_array", **kwargs})
    except TypeError as error:
        if "render_mode" not in str(error):
            raise
        # VisGym environments have no render_mode argument, and always render frames.
        return gymnasium.make(name, **kwargs)
