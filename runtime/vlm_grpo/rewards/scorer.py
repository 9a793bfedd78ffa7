"""Scores a batch of replies with the rewards that the settings name."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, mean
from typing import Any

from vlm_grpo.config.components import RewardConfig
from vlm_grpo.core.findings import RunError, excerpt, raise_errors
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.processes import cores_of_rank
from vlm_grpo.core.workers import WorkerProcess
from vlm_grpo.data.boxes import Frame, Syntax, View
from vlm_grpo.data.example import Example
from vlm_grpo.rewards.builtin import BuiltinGraders, Unscored
from vlm_grpo.rewards.catalog import GRADERS, METHODS, check_method, metric_name, plugin_name
from vlm_grpo.rewards.debug_log import append_gradings, debug_log_path
from vlm_grpo.rewards.extraction import last_answer
from vlm_grpo.rewards.file_workers import FileWorkers
from vlm_grpo.rewards.judge import JudgeFailed, judge_all, judge_url
from vlm_grpo.rewards.label_kinds import kind_of
from vlm_grpo.rewards.plugins import function_plugin
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply
from vlm_grpo.rewards.shaping import cosine_length, overlong_penalty
from vlm_grpo.rewards.task_reward import TaskRule

_MODULE_GRADERS = {"accuracy": "iou", "format": "rec_format"}
# None: the reward does not apply to the row.
Result = Grade | Unscored | None


@dataclass(frozen=True)
class Attempt:
    """One reply to one example. For an episode, `text` is the last reply, and `token_ids` covers all replies."""

    example: Example
    text: str
    token_ids: Sequence[int] = ()
    view: View = field(default_factory=View)
    model_columns: dict[str, Any] = field(default_factory=dict)  # such as image_grid_thw
    turns: Sequence[tuple[str, int]] = ()  # an episode's replies, each with its number of tokens

    @property
    def replies(self) -> Sequence[tuple[str, int]]:
        return self.turns or [(self.text, len(self.token_ids))]


@dataclass
class Score:
    total: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)  # unweighted, by reward name
    timeouts: int = 0
    errors: int = 0
    parsed: bool = True  # whether the built-in accuracy rewards found an answer
    correct: bool = False  # whether the task's reward marked the reply correct; a score above 0 is not enough
    # False if the task's reward is unknown or does not apply. `correct` then has no meaning.
    judged: bool | None = None
    # True if no reward could score the reply. `total` is then the mean of the scored replies in its group.
    unscored: bool = False


class Scorer:
    def __init__(
        self,
        config: RewardConfig,
        stop: StopRequest | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self._config = config
        self._stop, self._scoring = stop or StopRequest(), threading.Lock()
        self._weights = config.reward_weights or [1.0] * len(config.reward_funcs)
        self.task_rule = TaskRule.of(config.reward_funcs, config.reward_weights, config.task_reward)
        self._options = {"max_response_length": config.max_completion_length, **config.reward_function_kwargs}
        self._log = debug_log_path()
        self.builtin_rewards = [reward for reward in config.reward_funcs if not plugin_name(reward)]
        # Built-in rewards have their own workers, so that killing one does not reset the state of a user's reward
        # file.
        workers = config.reward_workers or cores_of_rank()
        self._builtins = BuiltinGraders(config.reward_timeout, self._stop, workers)
        self._files = FileWorkers(config, self._stop)
        self._functions = {
            name: function_plugin(metric_name(name), function, config)
            for name, function in (functions or {}).items()
        }
        # The loaded rewards that use an EasyR1 convention, and whether each of them needs its labels as text.
        self.easyr1_rewards = [name for name, plugin in self._functions.items() if plugin.convention != "columns"]
        self.gets_text_labels: dict[str, bool] = {}
        self.column_names: Collection[str] = ()  # the columns of all rows, so that every batch has every column
        # How the model writes boxes. These are set after the model's config is loaded.
        self.family_frame: Frame = "pixels"
        self.box_syntax: Syntax = "json"
        # For `trainer_state`. Outside training, they keep these values.
        self.finished_steps, self.total_steps, self.steps_per_epoch = 0, 1, 1

    @property
    def config(self) -> RewardConfig:
        return self._config

    @property
    def calls_functions(self) -> bool:
        """Whether a reward runs in this process, and not in a worker."""
        return bool(self._functions)

    def applies_to(self, example: Example) -> bool:
        """Episodes are scored by reward_funcs only if the settings ask for that."""
        return not example.env or self._config.rewards_apply_to_episodes

    def load_plugins(self) -> None:
        try:
            for reward in filter(plugin_name, self._config.reward_funcs):
                if reward not in self._functions and self._files.load(reward) != "columns":
                    self.easyr1_rewards.append(reward)
        except RunError as error:
            raise_errors(error.findings)

    def view(self, size: tuple[int, int] | None, resized: tuple[int, int] | None = None) -> View:
        if size is None:
            return View()
        reply_frame = self._config.reply_box_frame or self.family_frame
        return View(size, resized, self._config.box_frame or "pixels", reply_frame)

    def grader_name(self, reward: str, example: Example) -> str:
        if self._config.is_reward_customized_from_vlm_module:
            return _MODULE_GRADERS.get(reward, reward)
        return example.method if reward == "accuracy" else reward

    def graders_of(self, example: Example) -> list[str]:
        """The built-in graders that will score replies to this row."""
        rewards = self.builtin_rewards + (["accuracy"] if "length" in self.builtin_rewards else [])
        return [self.grader_name(reward, example) for reward in rewards if self.applies_to(example)]

    def check_label(self, example: Example) -> None:
        """Refuse a row on which no reply could earn a reward."""
        for name in self.graders_of(example):
            if name == example.method and (unknown := check_method(name)):
                raise example.origin.error(unknown.code, unknown.message, unknown.fix)
            if name == "llm":
                judge_url()
            if not GRADERS[name].can_grade(example.answer):
                message = f"The answer {excerpt(example.answer)} cannot be graded by {name}."
                fix = f"{name} needs {GRADERS[name].label_shape}."
                suited = kind_of(example.answer, example.question).method
                if suited and suited != name and GRADERS[suited].can_grade(example.answer):
                    fix += f" The method {suited} suits a label like this one."
                raise example.origin.error("label-unusable", message, fix)

    def score(self, attempts: Sequence[Attempt], seed: int = 0, finished_steps: int = 0) -> list[Score]:
        """Threads take turns, because they share the workers."""
        with self._scoring:
            self.finished_steps = finished_steps
            return self._score(attempts, seed)

    def _score(self, attempts: Sequence[Attempt], seed: int) -> list[Score]:
        scores = [Score() for _ in attempts]
        results: dict[str, list[Result]] = {}
        for reward, weight in zip(self._config.reward_funcs, self._weights, strict=True):
            name = metric_name(reward)
            values = self._values(reward, attempts, self.results(reward, attempts, seed, results), scores)
            for score, value in zip(scores, values, strict=True):
                if value is not None:
                    score.parts[name] = value
                    score.total += weight * value
            if self._log:
                append_gradings(
                    self._log, name, ((a.example, a.text, v) for a, v in zip(attempts, values, strict=True))
                )
        for index, (attempt, score) in enumerate(zip(attempts, scores, strict=True)):
            own_results = ((reward, results[reward][index]) for reward in self._config.reward_funcs)
            score.unscored = not attempt.turns and all(self._is_unscored(*pair, attempt) for pair in own_results)
            if not score.unscored:
                self.penalise_overlong(attempt, score)
        _set_unscored_to_group_mean(attempts, scores)
        self._mark_correct(attempts, results, scores)
        return scores

    def _is_unscored(self, reward: str, result: Result, attempt: Attempt) -> bool:
        """Whether the reward left the reply unscored: the reward does not apply, or the judge failed.

        A reply that makes a built-in grader hang or crash is not unscored, because the reply itself caused the
        failure.
        """
        grader = self.grader_name("accuracy" if reward == "length" else reward, attempt.example)
        return result is None or (isinstance(result, str) and grader == "llm")

    def _mark_correct(
        self, attempts: Sequence[Attempt], results: Mapping[str, list[Result]], scores: list[Score]
    ) -> None:
        """A reply is correct if it passes every task reward that applies to it."""
        rewards = {metric_name(reward): reward for reward in self._config.reward_funcs}
        roles = self.task_rule.roles(
            list(dict.fromkeys([*rewards, *(n for score in scores for n in score.parts)]))
        )
        tasks = [name.partition("/") for name in roles.task if roles.is_settled]
        for index, (attempt, score) in enumerate(zip(attempts, scores, strict=True)):
            passed = [
                _is_right(self.grader_name(rewards[name], attempt.example), result, part)
                for name, _, part in tasks
                if (result := results[rewards[name]][index]) is not None
            ]
            score.judged, score.correct = bool(passed), bool(passed) and all(passed)

    def penalise_overlong(self, attempt: Attempt, score: Score) -> None:
        if buffer := self._config.overlong_buffer_length:
            longest = max(length for _, length in attempt.replies)
            score.parts["overlong"] = overlong_penalty(longest, self._config.max_completion_length, buffer)
            score.total += self._config.overlong_penalty_factor * score.parts["overlong"]

    def results(
        self, reward: str, attempts: Sequence[Attempt], seed: int = 0, known: dict[str, list[Result]] | None = None
    ) -> list[Result]:
        """Returns one reward's result for each attempt.

        `known` caches the results of other rewards for the same attempts. `length` uses the results of `accuracy`.
        """
        known = {} if known is None else known
        if reward not in known:
            if plugin_name(reward):
                known[reward] = self._call_plugin(reward, attempts, seed)
            elif reward == "length":
                known[reward] = [
                    Grade(cosine_length(result.accuracy, len(attempt.token_ids)))
                    if isinstance(result, Grade)
                    else result
                    for attempt, result in zip(
                        attempts, self.results("accuracy", attempts, seed, known), strict=True
                    )
                ]
            else:
                known[reward] = self._grade(reward, attempts)
        return known[reward]

    def close(self) -> None:
        self._builtins.close()
        self._files.close()

    @property
    def processes(self) -> list[WorkerProcess]:
        return [*self._builtins.processes, *self._files.processes]

    def _values(
        self, reward: str, attempts: Sequence[Attempt], results: list[Result], scores: list[Score]
    ) -> list[float | None]:
        """Converts the results to numbers, and records their parts, timeouts and errors in `scores`."""
        values: list[float | None] = []
        for attempt, result, score in zip(attempts, results, scores, strict=True):
            grader = self.grader_name("accuracy" if reward == "length" else reward, attempt.example)
            if isinstance(result, Grade):
                score.parts |= {f"{metric_name(reward)}/{key}": value for key, value in result.parts.items()}
                score.parsed &= result.parsed or grader not in METHODS
            score.timeouts += result == "timeout"
            score.errors += result == "error"
            if not isinstance(result, str):
                values.append(result.score if result else None)
                continue
            peers = [
                other.score
                for peer, other in zip(attempts, results, strict=True)
                if peer.example is attempt.example and isinstance(other, Grade)
            ]
            # A judge's failure is not the reply's fault, so the reply gets its group's mean. A reply that made a
            # built-in grader fail gets 0, or its group's lowest score if that is negative.
            values.append(fmean(peers or [0.0]) if grader == "llm" else min([0.0, *peers]))
        return values

    def _grade(self, reward: str, attempts: Sequence[Attempt]) -> list[Result]:
        names = [self.grader_name(reward, attempt.example) for attempt in attempts]
        pairs = list(zip(names, attempts, strict=True))
        graded = iter(self._builtins.grade([(name, self._reply(a)) for name, a in pairs if name != "llm"]))
        judged = iter(self._judge([attempt for name, attempt in pairs if name == "llm"]))
        return [next(judged if name == "llm" else graded) for name in names]

    def _reply(self, attempt: Attempt) -> Reply:
        example = attempt.example
        tags_asked = not example.messages or any("<answer>" in message.text for message in example.messages)
        return Reply(
            attempt.text,
            example.answer,
            attempt.replies[-1][1],
            attempt.view,
            self.box_syntax,
            tags_asked,
            self._options,
        )

    def _judge(self, attempts: Sequence[Attempt]) -> list[Grade | Unscored]:
        cases = [(a.example.question, a.example.answer, last_answer(a.text)) for a in attempts]
        asked = [case for case in cases if case[1] and case[2]]
        verdicts = dict(zip(asked, judge_all(asked, self._config.judge, self._stop), strict=True)) if asked else {}
        if verdicts and all(isinstance(verdict, JudgeFailed) for verdict in verdicts.values()):
            message = f"The judge failed on every reply of the batch, with {verdicts[asked[0]]}."
            raise RunError("judge-failed", message, "Check OPENAI_API_BASE, OPENAI_API_KEY and --judge_model.")

        def result(verdict: float | JudgeFailed | None) -> Grade | Unscored:
            if isinstance(verdict, JudgeFailed):
                return "timeout" if verdict.timed_out else "error"
            return UNPARSED if verdict is None else Grade(verdict)

        return [result(verdicts.get(case)) for case in cases]

    def _call_plugin(self, reward: str, attempts: Sequence[Attempt], seed: int) -> list[Result]:
        rows = [_plugin_row(attempt) for attempt in attempts]
        names = {*self.column_names, *(name for row in rows for name in row)}
        columns = {name: [row.get(name) for row in rows] for name in names}
        state = {"global_step": self.finished_steps, "max_steps": self.total_steps}
        columns["trainer_state"] = [state | {"epoch": self.finished_steps / self.steps_per_epoch}] * len(rows)
        as_text = self._config.labels_as_text or self.gets_text_labels.get(reward)
        truths = [attempt.example.answer if as_text else attempt.example.ground_truth for attempt in attempts]
        if reward in self._functions:
            return list(self._functions[reward].call(columns, truths, self._config.reward_function_kwargs))
        try:
            return list(self._files.call(reward, columns, truths, [id(a.example) for a in attempts], seed))
        except RunError as error:
            origins = list(dict.fromkeys(str(attempt.example.origin) for attempt in attempts))
            batch = ", ".join(origins[:8]) + (", ..." if len(origins) > 8 else "")
            error.findings = [replace(f, message=f"{f.message} (rows: {batch})") for f in error.findings]
            raise


def _set_unscored_to_group_mean(attempts: Sequence[Attempt], scores: Sequence[Score]) -> None:
    totals: defaultdict[int, list[float]] = defaultdict(list)
    for attempt, score in zip(attempts, scores, strict=True):
        if not score.unscored:
            totals[id(attempt.example)].append(score.total)
    for attempt, score in zip(attempts, scores, strict=True):
        if score.unscored:
            score.total = mean(totals[id(attempt.example)] or [0.0])  # exact when they are all equal


def _is_right(grader: str, result: Grade | Unscored, part: str) -> bool:
    value = result.parts.get(part, result.accuracy) if isinstance(result, Grade) else 0.0
    return value > 0.5 if grader in GRADERS and GRADERS[grader].boxes else value >= 1


def _plugin_row(attempt: Attempt) -> dict[str, Any]:
    """The keywords that VLM-R1 and TRL pass."""
    example, view = attempt.example, attempt.view
    has_image = any(media.kind == "image" for media in example.media)
    return {
        "solution": f"<answer> {example.answer} </answer>",
        "image_size": list(view.size) if has_image else None,
        "resized_size": list(view.resized) if view.resized else None,
        **example.columns,
        **attempt.model_columns,
        "prompts": example.chat(),
        "completions": [{"role": "assistant", "content": text} for text, _ in attempt.replies],
        "completion_ids": list(attempt.token_ids),
        "problem": example.question,
        "image_path": [media.label for media in example.media],
        "accu_reward_method": example.method,
    }
