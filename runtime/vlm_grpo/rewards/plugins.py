"""Loading and calling users' reward files. This runs in the worker."""

import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from vlm_grpo.findings import Failure, describe, did_you_mean, excerpt
from vlm_grpo.rewards.catalog import plugin_name


@dataclass(frozen=True)
class Plugin:
    path: Path
    name: str
    function: Callable[..., Any]

    def failure(self, code: str, message: str, fix: str) -> Failure:
        line = getattr(getattr(self.function, "__code__", None), "co_firstlineno", None)
        return Failure(code, f"The reward {self.name} {message}.", fix, str(self.path), line)


@cache
def load_plugin(reward: str) -> Plugin:
    named = plugin_name(reward)
    assert named is not None
    if not named.path.is_file():
        fix = f"Correct the path. Relative paths start at {Path.cwd()}."
        raise Failure("file-missing", "There is no such reward file.", fix, str(named.path))
    module = _import(named.path)
    function = getattr(module, named.function, None)
    if not callable(function):
        defined = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        fix = f"{did_you_mean(named.function, defined)}It defines: {', '.join(defined) or 'no function'}."
        raise Failure("reward-unknown", f"The file has no function {named.function}.", fix, str(named.path))
    return Plugin(named.path, named.function, function)


def call_plugin(plugin: Plugin, columns: dict[str, list[Any]]) -> list[float | None]:
    """One score a completion. None means, as in TRL, that the reward does not apply to that row."""
    expected = len(columns["completions"])
    parameters = inspect.signature(plugin.function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        columns = {name: column for name, column in columns.items() if name in parameters}
    with _user_code(plugin.path, f"The reward {plugin.name}"):
        returned = plugin.function(**columns)
        if inspect.iscoroutine(returned):
            import asyncio

            returned = asyncio.run(returned)
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    fix = "Return a list with one finite number for each completion."
    if not isinstance(values, (list, tuple)):
        raise plugin.failure("reward-bad-result", f"returned {excerpt(values)}, not a list", fix)
    if len(values) != expected:
        raise plugin.failure("reward-bad-result", f"returned {len(values)} values for {expected} completions", fix)
    for index, value in enumerate(values):
        if value is not None and not _is_finite_number(value):
            raise plugin.failure("reward-bad-result", f"returned {excerpt(value)} for completion {index}", fix)
    return [None if value is None else float(value) for value in values]


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


@cache
def _import(path: Path) -> ModuleType:
    name = f"vlm_grpo_reward_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    with _user_code(path, "Loading the reward file"):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _user_code(path: Path, subject: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).resolve() == path.resolve()
        ]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None)
        fix = "Mend the code. A reward takes `completions` and columns such as `solution` as keywords."
        raise Failure("reward-raised", f"{subject} raised {describe(error)}", fix, str(path), line) from error
