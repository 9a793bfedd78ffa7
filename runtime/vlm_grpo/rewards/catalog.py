"""The built-in rewards by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vlm_grpo.findings import Finding, did_you_mean, excerpt
from vlm_grpo.rewards import text
from vlm_grpo.rewards.extraction import choice_letter, clean
from vlm_grpo.rewards.reply import Grade, Reply


@dataclass(frozen=True)
class Grader:
    grade: Callable[[Reply], Grade]
    # Truthy for a label that some reply can match. None: the label is not read.
    accepts: Callable[[str], object] | None = clean
    label_shape: str = "an answer that is not empty"
    symbolic: bool = False  # needs SymPy


METHODS: dict[str, Grader] = {
    "default": Grader(text.best_fitting, symbolic=True),
    "all_match": Grader(text.exact_match),
    "mcq": Grader(text.multiple_choice, choice_letter, "one choice letter"),
}
STANDALONE: dict[str, Grader] = {
    "format": Grader(text.think_answer_format, accepts=None),
}
GRADERS = METHODS | STANDALONE
REWARD_NAMES = ("accuracy", *STANDALONE)


@dataclass(frozen=True)
class PluginName:
    path: Path
    function: str


def plugin_name(reward: str) -> PluginName | None:
    path, _, function = reward.rpartition(":")
    return PluginName(Path(path).expanduser(), function) if path.endswith(".py") and function else None


def metric_name(reward: str) -> str:
    plugin = plugin_name(reward)
    return plugin.function if plugin else reward


def check_reward_names(rewards: Sequence[str]) -> Iterator[Finding]:
    names = [metric_name(reward) for reward in rewards]
    for name in sorted({name for name in names if names.count(name) > 1}):
        fix = "List each once, with a weight in reward_weights, or rename one function."
        yield Finding("error", "settings-conflict", f"Two rewards are named {excerpt(name)}.", fix)
    for reward in rewards:
        if reward not in REWARD_NAMES and not plugin_name(reward):
            hint = (
                f"{reward} is a reward_method of accuracy. "
                if reward in METHODS
                else did_you_mean(reward, REWARD_NAMES)
            )
            fix = f"{hint}Use {', '.join(REWARD_NAMES)} or FILE.py:function."
            yield Finding("error", "reward-unknown", f"Unknown reward {excerpt(reward)}.", fix)


def check_method(method: str) -> Finding | None:
    if method in METHODS:
        return None
    fix = f"{did_you_mean(method, METHODS)}The methods are {', '.join(METHODS)}."
    return Finding("error", "reward-unknown", f"Unknown reward method {excerpt(method)}.", fix)
