"""Loads and calls users' reward functions. Reward files run in a worker process."""

import asyncio
import inspect
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from vlm_grpo.config.components import RewardConfig
from vlm_grpo.core.findings import Failure, InputError, did_you_mean, excerpt
from vlm_grpo.core.user_code import import_file, user_code
from vlm_grpo.rewards.catalog import FUNCTION_FILE, plugin_name
from vlm_grpo.rewards.reply import Grade
from vlm_grpo.rewards.swift import allow_swift_imports, instance_of, is_swift_reward, swift_columns

_WRONG_TYPE = (TypeError, AttributeError)
_LABEL_NAME = re.compile(r"(\w+_)?(truth|gt|label|answer|solution|target|reference|gold)(s?)(_str)?(s|_list)?")


class TrainerState(list[dict[str, Any]]):
    """TRL's `trainer_state`. It is also a list with one entry per reply, for rewards that index every keyword."""

    def __getattr__(self, name: str) -> Any:
        if name not in self[0]:
            raise AttributeError(f"trainer_state has no {name}; it has {', '.join(self[0])}")
        return self[0][name]


@dataclass(frozen=True)
class Plugin:
    path: Path
    name: str
    function: Callable[..., Any]
    # `columns` is the convention of VLM-R1 and TRL. `batch` and `sequential` are EasyR1's conventions.
    convention: str
    # Until June 2025 EasyR1 passed the reply and the label as two arguments, and not in one dict.
    takes_pair: bool = False
    is_swift: bool = False  # a reward class of ms-swift, which takes the columns in another form

    def require_keywords(self, keywords: dict[str, Any]) -> None:
        if self.convention == "columns":
            return
        try:
            inspect.signature(self.function).bind(*[None] * (1 + self.takes_pair), **keywords)
        except TypeError as error:
            problem = f"cannot be called with reward_function_kwargs {excerpt(keywords)} ({error})"
            fix = (
                "The function's parameters must begin with (reward_inputs), (reward_input), "
                "(predicts, ground_truths) or (predict, ground_truth). If it has one of the last two forms with "
                "other parameter names, pass --reward_type batch or sequential. Use --reward_function_kwargs to "
                "set its remaining parameters, and remove any key that the function does not take."
            )
            raise self._failure("bad-value", problem, fix) from error

    def call(
        self, columns: dict[str, list[Any]], truths: list[Any], keywords: dict[str, Any]
    ) -> list[Grade | None]:
        """Returns one grade per reply. As in TRL, None means that the reward does not apply to that row."""
        try:
            with user_code(self.path, f"The reward {self.name}", "reward-raised"):
                returned = self._invoke(columns, truths, keywords)
        except Failure as failure:
            label_types = sorted({type(truth).__name__ for truth in truths} - {"str"})
            if label_types and self.convention != "columns" and isinstance(failure.__cause__, _WRONG_TYPE):
                hint = (
                    "The reward gets each label with the type that it has in the row, "
                    f"here as {' or '.join(label_types)}. If it needs text, "
                )
                failure.findings = [replace(f, fix=f"{hint}add --labels_as_text.") for f in failure.findings]
            raise
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, (list, tuple)):
            raise self._bad_result(f"returned {excerpt(values)}, not a list")
        if len(values) != len(truths):
            raise self._bad_result(f"returned {len(values)} values for {len(truths)} replies")
        return [self._grade(index, value) for index, value in enumerate(values)]

    def _invoke(self, columns: dict[str, list[Any]], truths: list[Any], keywords: dict[str, Any]) -> Any:
        if self.convention == "columns":
            if grids := columns.get("image_grid_thw"):  # VLM-R1 passes tensors, so files call .item() on them
                columns = columns | {"image_grid_thw": [grid and np.array(grid) for grid in grids]}
            columns = swift_columns(columns) if self.is_swift else columns
            if "trainer_state" in columns:
                columns = columns | {"trainer_state": TrainerState(columns["trainer_state"])}
            offered, parameters = columns | keywords, inspect.signature(self.function).parameters
            texts = [offered.pop("completions")] if self.is_swift else []  # its parameter may have any name
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                offered = {name: value for name, value in offered.items() if name in parameters}
            return _awaited(self.function(*texts, **offered))
        if self.takes_pair:
            replies = [completion[-1]["content"] for completion in columns["completions"]]
            if self.convention == "batch":
                return _awaited(self.function(replies, list(truths), **keywords))
            return [_awaited(self.function(*pair, **keywords)) for pair in zip(replies, truths, strict=True)]
        inputs = [
            {"response": completion[-1]["content"], "response_length": len(ids), "ground_truth": truth}
            for completion, ids, truth in zip(
                columns["completions"], columns["completion_ids"], truths, strict=True
            )
        ]
        if self.convention == "batch":
            return _awaited(self.function(inputs, **keywords))
        return [_awaited(self.function(item, **keywords)) for item in inputs]

    def _grade(self, index: int, value: Any) -> Grade | None:
        if value is None and self.convention == "columns":
            return None
        numbers = dict(value) if isinstance(value, dict) else {"overall": value}
        if "overall" not in numbers or not all(map(_is_finite_number, numbers.values())):
            raise self._bad_result(f"returned {excerpt(value)} for reply {index}")
        return Grade(float(numbers.pop("overall")), parts={str(key): float(part) for key, part in numbers.items()})

    def _bad_result(self, problem: str) -> Failure:
        fix = "For each reply, return a finite number, or a dict of finite numbers that has the key `overall`."
        if self.convention != "columns":
            fix += f" The function was called with the convention --reward_type {self.convention}."
        return self._failure("reward-bad-result", problem, fix)

    def _failure(self, code: str, problem: str, fix: str) -> Failure:
        line = getattr(getattr(self.function, "__code__", None), "co_firstlineno", None)
        return Failure(code, f"The reward {self.name} {problem}.", fix, str(self.path), line)


@cache
def load_plugin(
    reward: str, reward_type: str | None = None, keywords: frozenset[str] = frozenset(), class_options: str = "{}"
) -> Plugin:
    """`keywords` are the names in reward_function_kwargs. `class_options` is the `args` of a class, as JSON."""
    named = plugin_name(reward)
    assert named is not None
    if named.path.name == FUNCTION_FILE:
        message = f"The reward {named.function} was passed as a Python function, so the run has no copy of it."
        raise InputError(
            "file-missing", message, "Put the function in a file, and pass --reward_funcs FILE.py:NAME."
        )
    allow_swift_imports(named.path)
    module = import_file(named.path, "reward file", "reward-raised")
    registered = registry if isinstance(registry := vars(module).get("orms"), dict) else {}
    function = registered.get(named.function) or getattr(module, named.function, None)
    if not callable(function):
        defined = [name for name, value in vars(module).items() if inspect.isfunction(value)] + list(registered)
        fix = f"{did_you_mean(named.function, defined)}The file defines: {', '.join(defined) or 'no function'}."
        raise Failure("reward-unknown", f"The file has no function {named.function}.", fix, str(named.path))
    is_swift = is_swift_reward(function) or any(function is one for one in registered.values())
    return _plugin(
        named.path,
        named.function,
        function,
        vars(module),
        is_swift,
        reward_type,
        keywords,
        json.loads(class_options),
    )


def function_plugin(name: str, function: Callable[..., Any], config: RewardConfig) -> Plugin:
    path = Path(getattr(getattr(function, "__code__", None), "co_filename", name))
    keywords = config.reward_function_kwargs
    return _plugin(
        path, name, function, {}, is_swift_reward(function), config.reward_type, keywords, config.class_options
    )


def _plugin(
    path: Path,
    name: str,
    function: Callable[..., Any],
    namespace: dict[str, Any],
    is_swift: bool,
    reward_type: str | None,
    keywords: Collection[str],
    class_options: Mapping[str, Any],
) -> Plugin:
    if inspect.isclass(function):
        with user_code(path, f"Creating the reward {name}", "reward-raised"):
            function = instance_of(function, class_options)
    if is_swift:
        return Plugin(path, name, function, "columns", is_swift=True)
    return Plugin(path, name, function, *_convention(namespace, function, path, reward_type, keywords))


def _convention(
    namespace: dict[str, Any],
    function: Callable[..., Any],
    path: Path,
    reward_type: str | None,
    keywords: Collection[str],
) -> tuple[str, bool]:
    """Returns the calling convention, and whether the function takes the reply and the label as two arguments."""
    parameters = inspect.signature(function).parameters
    named = [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD]
    if not named or {"completions", "completion_ids", "prompts"} & set(named):
        return "columns", False
    declared = namespace.get("REWARD_TYPE", reward_type)
    if "solution" in named and not (declared and named[1:2] == ["solution"]):
        return "columns", False
    if "solution_str" in named and not (declared and named[0] == "solution_str"):
        fix = "Wrap the function in `def main(reward_input)`. That dict has `response` and `ground_truth`."
        if named[0] == "solution_str":
            fix = (
                "If the function takes one reply and its label, as in EasyR1 0.3.0, pass --reward_type sequential."
            )
        raise Failure(
            "reward-unknown", "The reward function uses verl's convention, which is not supported.", fix, str(path)
        )
    second = parameters[named[1]] if len(named) > 1 and not named[0].startswith("reward_input") else None
    is_required = second and second.default is second.empty and second.kind is second.POSITIONAL_OR_KEYWORD
    required = second.name if second and is_required and second.name not in keywords else None
    label = _LABEL_NAME.fullmatch(required or "")
    if label:
        is_list = re.match(r"(<class ')?(typing\.)?(list|sequence)", str(parameters[named[0]].annotation).lower())
        inferred = "batch" if label[3] or label[5] or is_list else "sequential"
    else:
        inferred = "sequential" if named[0] == "reward_input" else "batch"
    convention = namespace.get("REWARD_TYPE", reward_type or inferred)
    if convention not in ("batch", "sequential"):
        message = f"REWARD_TYPE is {excerpt(convention)}."
        raise Failure("bad-value", message, "Set REWARD_TYPE to 'batch' or 'sequential'.", str(path))
    if reward_type not in (None, convention):
        message = f"The file's REWARD_TYPE is {convention}, and the setting reward_type is {reward_type}."
        raise Failure("settings-conflict", message, f"Pass --reward_type {convention}.", str(path))
    return convention, bool(label or (required and declared))


def _awaited(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    with ThreadPoolExecutor(1) as pool:  # in a notebook, this thread already runs an event loop
        return pool.submit(asyncio.run, value).result()


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
