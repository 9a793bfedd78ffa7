"""The settings for multi-turn episodes, and the names of environments."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from vlm_grpo.config.fields import JsonObject, Section, parse_json, setting
from vlm_grpo.core.findings import Finding, did_you_mean, excerpt

NO_ENVIRONMENT = "none"
DEFAULT_MAX_TURNS = 20
ZOOM = "zoom"
ZOOM_TOOL = "image_zoom_in_tool"  # the name that DeepEyes' rows and checkpoints use
ZOOM_CROPS = ("chosen", "random", "none")


@dataclass(frozen=True)
class BuiltIn:
    module: str
    class_name: str
    max_turns: int = DEFAULT_MAX_TURNS
    needs_rows: bool = False  # the environment needs data rows with a question and an answer


BUILT_IN = {
    "geometry3k": BuiltIn("geometry3k", "Geometry3k", 3, needs_rows=True),
    ZOOM: BuiltIn("zoom", "Zoom", 4, needs_rows=True),
    "maze": BuiltIn("maze", "Maze", 18),
    "gymnasium": BuiltIn("gym_wrapper", "Gymnasium"),
    "visgym": BuiltIn("gym_wrapper", "VisGym"),
}


def file_and_class(source: str) -> tuple[Path, str] | None:
    path, _, name = source.rpartition(":")
    return (Path(path).expanduser(), name) if path.endswith(".py") and name.isidentifier() else None


def short_name(source: str) -> str:
    """The environment's name without its file path, because the file may move."""
    return source.rpartition(":")[2]


def check_source(source: str, registered: Mapping[str, str]) -> Finding | None:
    known = [*BUILT_IN, *registered]
    if source in known or file_and_class(source):
        return None
    fix = f"{did_you_mean(source, known)}Use FILE.py:Class or one of {', '.join(known)}."
    return Finding("error", "env-unknown", f"Unknown environment {excerpt(source)}.", fix)


FOR_EPISODES_ONLY = "env_config env_classes max_turns max_episode_length env_timeout"


class EpisodeSettings(Section):
    """Episodes"""

    env: str | None = setting(
        None,
        "The environment for all rows: geometry3k, zoom, maze, gymnasium, FILE.py:Class, or none for no "
        "environment. Default: each row's env_class, if it names a known environment.",
        may_change=True,
        min_length=1,
    )
    env_config: JsonObject = setting({}, 'Settings for the environment, as a JSON object such as {"size": 7}.')
    env_classes: Annotated[dict[str, str], BeforeValidator(parse_json)] = setting(
        {},
        'A JSON map from a row\'s env_class to its environment, such as {"search": "mine.py:Search"}.',
        may_change=True,
    )
    max_turns: int | None = setting(
        None,
        "Maximum number of turns (replies) per episode. Default: 3 for geometry3k, 4 for zoom, 18 for maze, and "
        "otherwise 20.",
        ge=1,
        le=1000,
    )
    max_episode_length: int | None = setting(
        None,
        "Maximum number of tokens per episode, counting the prompt, the replies and the observations. Default: "
        "the model's context length.",
        ge=2,
    )
    env_timeout: float = setting(
        60.0, "Time limit in seconds for one call to an environment.", gt=0, le=86400, may_change=True
    )
    add_reward_funcs: bool = setting(
        False,
        "Add the scores of the default reward_funcs to the environment's reward for an episode. If you set "
        "reward_funcs yourself, their scores are always added.",
        may_change=True,
    )

    @property
    def env_of_all_rows(self) -> str | None:
        return None if self.env == NO_ENVIRONMENT else self.env

    @property
    def effective_max_turns(self) -> int:
        """The maximum number of turns in any episode of the run."""
        built_in = BUILT_IN.get(self.env_classes.get(str(self.env), str(self.env)))
        return self.max_turns or (built_in.max_turns if built_in else DEFAULT_MAX_TURNS)
