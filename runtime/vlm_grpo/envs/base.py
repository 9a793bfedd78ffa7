"""The environment interface. Any class with these methods works, including a class written for SkyRL."""

from collections.abc import Mapping
from typing import Any, TypedDict

Chat = list[dict[str, Any]]


class Step(TypedDict):
    observations: Chat
    reward: float
    done: bool


class Environment:
    """Runs one episode.

    `extras` holds the row's other columns, plus `ground_truth`, `max_turns` and `seed`. It also has `image_size`,
    `resized_size` and `image_view` for the row's first image.
    """

    def __init__(self, env_config: dict[str, Any], extras: dict[str, Any]) -> None:
        self.env_config, self.extras = env_config, extras

    @classmethod
    def prepare(cls) -> None:
        """Put slow imports here. This method runs once, and the processes of all episodes inherit the result."""

    def init(self, prompt: Chat) -> tuple[Chat, dict[str, Any]]:
        """Return the first messages and a dict, which is ignored. Equal `extras` must produce equal messages."""
        return prompt, {}

    def step(self, action: str) -> Step:
        raise NotImplementedError("An environment needs a step method.")

    def finish(self) -> float:
        """Return a final reward. Called only if the episode runs out of turns or tokens before it is done."""
        return 0.0

    def get_metrics(self) -> Mapping[str, float]:
        """Return numbers to average over episodes. Accuracy is computed from `success`."""
        return {}

    def close(self) -> None:
        """Called after every episode, unless the episode's process crashed or had to be killed."""


def user_message(*parts: Any) -> dict[str, Any]:
    """Build a user message from texts and images. An image is a PIL image, an array, a file's bytes or a Path."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def configured(env_config: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """The defaults, updated with `env_config`. Raises ValueError for a key that has no default."""
    for key in env_config.keys() - defaults.keys():
        raise ValueError(
            f"env_config has the key {key!r}; this environment takes: {', '.join(defaults) or 'none'}"
        )
    return {**defaults, **env_config}
