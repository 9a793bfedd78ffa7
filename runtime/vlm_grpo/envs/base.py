"""What an environment is. Any class with these methods will do, such as one written for SkyRL."""

from collections.abc import Mapping
from typing import Any, TypedDict

Chat = list[dict[str, Any]]


class Step(TypedDict):
    observations: Chat
    reward: float
    done: bool


class Environment:
    """One episode. `extras` holds the row's other columns, with `ground_truth`, `max_turns` and `seed`."""

    def __init__(self, env_config: dict[str, Any], extras: dict[str, Any]) -> None:
        self.env_config, self.extras = env_config, extras

    @classmethod
    def prepare(cls) -> None:
        """Slow imports. It runs once, and the processes of all episodes inherit the result."""

    def init(self, prompt: Chat) -> tuple[Chat, dict[str, Any]]:
        """The first messages. They must be the same for the same `extras`."""
        return prompt, {}

    def step(self, action: str) -> Step:
        raise NotImplementedError("An environment needs a step method.")

    def finish(self) -> float:
        """A last reward, when the limit of turns or tokens ends an episode that is not done."""
        return 0.0

    def get_metrics(self) -> Mapping[str, float]:
        """Numbers to average over episodes. `success` is what accuracy counts."""
        return {}

    def close(self) -> None:
        """Called however the episode ends."""


def user_message(*parts: Any) -> dict[str, Any]:
    """Of texts and images. An image is a PIL image, an array, a file's bytes or a Path."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def configured(env_config: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """The config over these defaults, with no other key."""
    for key in env_config.keys() - defaults.keys():
        raise ValueError(
            f"env_config has the key {key!r}; this environment takes: {', '.join(defaults) or 'none'}"
        )
    return {**defaults, **env_config}
