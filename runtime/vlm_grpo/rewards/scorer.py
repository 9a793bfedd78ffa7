"""Scoring a batch of replies with the rewards that the settings name."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.example import Example
from vlm_grpo.findings import RunError, excerpt, raise_errors
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.rewards.catalog import GRADERS, check_method, metric_name, plugin_name
from vlm_grpo.rewards.process import RewardProcess, WorkerDied
from vlm_grpo.rewards.reply import Grade, Reply

_START_UP_SECONDS = 120.0


@dataclass(frozen=True)
class Attempt:
    """One reply to one example."""

    example: Example
    text: str
    token_ids: Sequence[int] = ()
    model_columns: dict[str, Any] = field(default_factory=dict)  # such as image_grid_thw


@dataclass
class Score:
    total: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)  # unweighted, by reward name
    timeouts: int = 0
    errors: int = 0


class Scorer:
    def __init__(self, settings: Settings, stop: StopRequest | None = None) -> None:
        self._settings = settings
        self._stop = stop or StopRequest()
        self._weights = settings.reward_weights or [1.0] * len(settings.reward_funcs)
        # Built-ins have a process of their own: killing it must not reset the state of a user's file.
        self._builtins: RewardProcess | None = None
        self._plugins: RewardProcess | None = None
        self._symbolic_loaded = False
        self.column_names: Collection[str] = ()  # over all rows, so that every batch has every column

    def load_plugins(self) -> None:
        try:
            for reward in filter(plugin_name, self._settings.reward_funcs):
                self._ask_plugin(reward, job="load")
        except RunError as error:
            raise_errors(error.findings)

    def check_label(self, example: Example) -> None:
        """Refuse a row on which no reply could earn a reward."""
        for reward in self._settings.reward_funcs:
            if plugin_name(reward):
                continue
            if reward == "accuracy" and (unknown := check_method(example.method)):
                raise example.origin.error(unknown.code, unknown.message, unknown.fix)
            name = self._grader_name(reward, example)
            grader = GRADERS[name]
            if grader.accepts and not grader.accepts(example.answer):
                message = f"The answer {excerpt(example.answer)} cannot be graded by {name}."
                raise example.origin.error("label-unusable", message, f"{name} needs {grader.label_shape}.")

    def score(self, attempts: Sequence[Attempt], seed: int = 0) -> list[Score]:
        scores = [Score() for _ in attempts]
        for reward, weight in zip(self._settings.reward_funcs, self._weights, strict=True):
            if plugin_name(reward):
                values = self._call_plugin(reward, attempts, seed)
            else:
                values = [self._grade(reward, *pair) for pair in zip(attempts, scores, strict=True)]
            for score, value in zip(scores, values, strict=True):
                if value is not None:
                    score.parts[metric_name(reward)] = value
                    score.total += weight * value
        for attempt, score in zip(attempts, scores, strict=True):
            if not score.parts:
                origin = attempt.example.origin
                message = "Every reward returned None for a reply to this row."
                raise RunError("reward-bad-result", message, "Return a number from one.", origin.file, origin.line)
        return scores

    def close(self) -> None:
        for process in filter(None, (self._builtins, self._plugins)):
            process.close()
        self._builtins = self._plugins = None

    def _grader_name(self, reward: str, example: Example) -> str:
        return example.method if reward == "accuracy" else reward

    def _grade(self, reward: str, attempt: Attempt, score: Score) -> float:
        self._stop.check()
        name = self._grader_name(reward, attempt.example)
        if self._builtins is None:
            self._builtins, self._symbolic_loaded = RewardProcess(self._stop), False
        if GRADERS[name].symbolic and not self._symbolic_loaded:
            self._builtins.ask(_START_UP_SECONDS, job="warm_up")
            self._symbolic_loaded = True
        reply = Reply(attempt.text, attempt.example.answer, len(attempt.token_ids))
        try:
            result = self._builtins.ask(
                self._settings.reward_timeout, job="grade", grader=name, reply=asdict(reply)
            )
            return Grade(**result).score
        except TimeoutError:
            score.timeouts += 1
        except WorkerDied:
            score.errors += 1
        self._builtins.close()
        self._builtins = None
        return 0.0

    def _call_plugin(self, reward: str, attempts: Sequence[Attempt], seed: int) -> list[float | None]:
        rows = [_plugin_row(attempt) for attempt in attempts]
        names = {*self.column_names, *(name for row in rows for name in row)}
        columns = {name: [row.get(name) for row in rows] for name in names}
        try:
            return self._ask_plugin(reward, job="call", columns=columns, seed=seed)
        except RunError as error:
            origins = list(dict.fromkeys(str(attempt.example.origin) for attempt in attempts))
            batch = ", ".join(origins[:8]) + (", ..." if len(origins) > 8 else "")
            error.findings = [replace(f, message=f"{f.message} (rows: {batch})") for f in error.findings]
            raise

    def _ask_plugin(self, reward: str, **request: Any) -> Any:
        self._plugins = self._plugins or RewardProcess(self._stop)
        limit, file = self._settings.reward_plugin_timeout, reward.rpartition(":")[0]
        try:
            return self._plugins.ask(limit, reward=reward, **request)
        except TimeoutError as error:
            self.close()
            message = f"The reward {metric_name(reward)} did not return within {limit:g} s."
            raise RunError(
                "reward-timeout", message, "Mend it, or raise --reward_plugin_timeout.", file
            ) from error
        except WorkerDied as error:
            self.close()
            message = f"The process of the reward {metric_name(reward)} ended with {error}."
            raise RunError(
                "reward-raised", message, "Look for a crash or a lack of memory in it.", file
            ) from error


def _plugin_row(attempt: Attempt) -> dict[str, Any]:
    """The keywords that VLM-R1 and TRL pass."""
    example = attempt.example
    return {
        **example.columns,
        **attempt.model_columns,
        "prompts": example.chat(),
        "completions": [{"role": "assistant", "content": attempt.text}],
        "completion_ids": list(attempt.token_ids),
        "problem": example.question,
        "solution": f"<answer> {example.answer} </answer>",
        "image_path": [media.label for media in example.media],
        "accu_reward_method": example.method,
    }
