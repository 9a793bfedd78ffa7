"""Episodes of several turns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator

from vlm_grpo.config.fields import JsonObject, Section, parse_json, setting
from vlm_grpo.envs.catalog import BUILT_IN, MOST_DEFAULT_TURNS, NO_ENVIRONMENT, check_source
from vlm_grpo.findings import Finding

if TYPE_CHECKING:
    from vlm_grpo.config.schema import Settings

FOR_EPISODES_ONLY = "env_config env_classes max_turns max_episode_length env_timeout"


class EpisodeSettings(Section):
    """Episodes"""

    env: str | None = setting(
        None,
        "The environment of every row: geometry3k, maze, gymnasium, FILE.py:Class, or none. "
        "Default: the row's env_class, if it is known.",
        free=True,
        min_length=1,
    )
    env_config: JsonObject = setting({}, 'JSON for the environment, as {"size": 7}.')
    env_classes: Annotated[dict[str, str], BeforeValidator(parse_json)] = setting(
        {}, 'JSON map from a row\'s env_class to its environment, as {"search": "mine.py:Search"}.', free=True
    )
    max_turns: int | None = setting(
        None, "Most replies an episode. Default: 3 for geometry3k, 18 for maze, else 20.", ge=1, le=1000
    )
    max_episode_length: int | None = setting(
        None, "Most tokens an episode: prompt, replies and observations. Default: the model's limit.", ge=2
    )
    env_timeout: float = setting(60.0, "Seconds that an environment gets for one call.", gt=0, le=86400, free=True)
    add_reward_funcs: bool = setting(
        False,
        "Add the default reward_funcs to an episode's reward. Any that you name are added anyway.",
        free=True,
    )

    @property
    def env_of_all_rows(self) -> str | None:
        return None if self.env == NO_ENVIRONMENT else self.env

    @property
    def most_turns(self) -> int:
        """Of any episode of the run."""
        built_in = BUILT_IN.get(self.env_classes.get(str(self.env), str(self.env)))
        return self.max_turns or (built_in.max_turns if built_in else MOST_DEFAULT_TURNS)


def adds_reward_funcs(settings: Settings) -> bool:
    return settings.add_reward_funcs or settings.changed("reward_funcs")


def check(settings: Settings) -> Iterator[Finding]:
    if settings.env_of_all_rows:
        yield from filter(None, [check_source(settings.env_of_all_rows, settings.env_classes)])
    yield from filter(None, (check_source(source, {}) for source in settings.env_classes.values()))
    if (settings.max_episode_length or 10**12) <= settings.max_completion_length:
        message = "max_episode_length cannot hold a prompt and one reply of max_completion_length."
        yield Finding("error", "settings-conflict", message, "Raise it: max_completion_length is for one turn.")


def unused(settings: Settings) -> list[tuple[object, str, str]]:
    """When which settings cannot matter, and why."""
    rewards = "reward_weights reward_method reward_by_source reward_function_kwargs reward_timeout"
    rewards += " reward_workers"
    only_env = settings.env_of_all_rows and not adds_reward_funcs(settings)
    return [
        (settings.env == NO_ENVIRONMENT, FOR_EPISODES_ONLY, "env is none"),
        (only_env, rewards, "without reward_funcs, only the environment rewards an episode"),
    ]
