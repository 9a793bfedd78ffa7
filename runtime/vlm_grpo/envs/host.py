"""The host process, which runs one episode at a time and isolates the failures of its environment."""

import importlib
import inspect
import json
import math
import numbers
import signal
import traceback
from collections.abc import Mapping
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vlm_grpo.config.episode_settings import BUILT_IN, file_and_class
from vlm_grpo.core.findings import Failure, describe, did_you_mean, excerpt
from vlm_grpo.core.user_code import import_file, user_code
from vlm_grpo.core.workers import seed_libraries
from vlm_grpo.envs.messages import from_chat, to_chat

INTERRUPT = signal.SIGUSR1  # not SIGALRM, which environments may use for their own timeouts


class OutOfTime(BaseException):
    """A BaseException, so that an environment's `except Exception` does not catch it."""


@cache
def environment_class(source: str) -> Any:
    if built_in := BUILT_IN.get(source):
        found = getattr(importlib.import_module(f"vlm_grpo.envs.{built_in.module}"), built_in.class_name)
        found.prepare()
        return found
    path, name = file_and_class(source) or (Path(source), "")
    module = import_file(path, "environment file", "env-broken")
    classes = [key for key, one in vars(module).items() if inspect.isclass(one) and hasattr(one, "step")]
    if name not in classes:
        fix = f"{did_you_mean(name, classes)}Its classes with a step method: {', '.join(classes) or 'none'}."
        raise Failure("env-unknown", f"The file has no class {name} with a step method.", fix, str(path))
    found = getattr(module, name)
    with user_code(path, f"{name}.prepare", "env-broken"):
        _call_if_present(found, "prepare")
    return found


class Host:
    def __init__(self) -> None:
        self._env: Any = None
        self._source = ""

    def serve(self, connection: Connection) -> None:
        """Handle calls until the connection is closed or an environment fails.

        The process is not reused after a failure, because the environment may have left it in a bad state.
        """
        signal.signal(INTERRUPT, _interrupt)
        try:
            while True:
                call = json.loads(connection.recv_bytes())
                result = self._dispatch(call.pop("method"), call)
                connection.send_bytes(json.dumps(result).encode())
                if "fault" in result:
                    return
        finally:
            self._close()

    def init(self, source: str, config: Any, extras: Any, prompt: Any, seed: int) -> dict[str, Any]:
        self._source, kind, given = source, environment_class(source), from_chat(prompt)
        seed_libraries(seed)
        parameters = inspect.signature(kind).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        offered = {"env_config": config, "extras": extras}
        self._env = kind(**{name: one for name, one in offered.items() if takes_any or name in parameters})
        returned = self._env.init(prompt) if hasattr(self._env, "init") else prompt
        has_metadata = isinstance(returned, tuple) and len(returned) == 2
        messages = from_chat(returned[0] if has_metadata else returned)
        if not messages or messages[-1].role == "assistant":
            raise ValueError("the first messages do not end with a message for the model to answer")
        return {"messages": None if messages == given else to_chat(messages)}

    def step(self, action: str) -> dict[str, Any]:
        step = self._env.step(action)
        if not isinstance(step, Mapping) or not {"reward", "done"} <= step.keys():
            raise ValueError(f"step must return a dict of observations, reward and done, not {excerpt(step)}")
        done = bool(step["done"])
        messages = from_chat([] if done else step["observations"])
        return {"messages": to_chat(messages), "reward": _reward(step["reward"]), "done": done}

    def end(self, done: bool) -> dict[str, Any]:
        reward = 0.0 if done else _reward(_call_if_present(self._env, "finish") or 0.0)
        metrics = _call_if_present(self._env, "get_metrics") or {}
        self._close()
        return {"reward": reward, "metrics": {str(k): float(v) for k, v in metrics.items() if _is_number(v)}}

    def _dispatch(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return getattr(self, method)(**arguments)
        except BaseException as error:  # noqa: BLE001 - the error is sent to the trainer
            hung = isinstance(error, OutOfTime)
            name = "finish, get_metrics or close" if method == "end" else method
            problem = f"{name} did not return in time" if hung else f"{name} failed with {describe(error, 300)}"
            return {"fault": {"problem": problem, "hung": hung, **self._error_location(error)}}

    def _error_location(self, error: BaseException) -> dict[str, Any]:
        if not (named := file_and_class(self._source)):
            return {}
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == named[0].resolve()]
        return {"file": str(named[0]), "line": lines[-1] if lines else None}

    def _close(self) -> None:
        env, self._env = self._env, None
        _call_if_present(env, "close")


def _interrupt(_number: int, _frame: Any) -> None:
    raise OutOfTime


def _call_if_present(holder: Any, name: str) -> Any:
    return getattr(holder, name)() if hasattr(holder, name) else None


def _is_number(value: Any) -> bool:
    value = value.item() if getattr(value, "shape", None) == () else value
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _reward(value: Any) -> float:
    if not _is_number(value):
        raise ValueError(f"the reward {excerpt(value)} is not a finite number")
    return float(value)
