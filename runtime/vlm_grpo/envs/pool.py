"""The trainer's interface to the environments. Several threads may advance different episodes."""

import importlib.util
import itertools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vlm_grpo.config.components import EnvironmentConfig
from vlm_grpo.config.episode_settings import BUILT_IN, DEFAULT_MAX_TURNS, ZOOM, file_and_class
from vlm_grpo.core.findings import Finding, InputError, MissingDependency, RunError, raise_errors
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.workers import WorkerDied, WorkerProcess
from vlm_grpo.data.boxes import Syntax, View
from vlm_grpo.data.example import Example, Message
from vlm_grpo.data.generated import STUB_PROMPT
from vlm_grpo.data.images import verify_image
from vlm_grpo.envs.channel import Channel
from vlm_grpo.envs.messages import from_chat, to_chat
from vlm_grpo.rewards.image_view import image_view_of

_LOAD_SECONDS = 300.0
_SLACK_SECONDS = 120.0  # for the supervisor's own work
_MAX_WARNINGS = 5
_MAX_FAILED_BATCHES = 5
Ending = Literal["done", "out_of_turns", "out_of_tokens", "failed", "timed_out"]
UNEQUAL_STARTS = "init returned different first messages for episodes of the same group"


@dataclass(frozen=True)
class Fault:
    problem: str
    hung: bool = False
    file: str | None = None
    line: int | None = None

    def finding(self, example: Example) -> Finding:
        fix = (
            "Fix the environment, or raise --env_timeout."
            if self.hung
            else "Test the environment with scripts/try_environment.sh."
        )
        if self.problem == UNEQUAL_STARTS:
            fix = 'Seed every random choice in init with extras["seed"].'
        origin = example.origin
        message = f"An episode of {origin} failed: {self.problem.rstrip('.')}."
        file, line = (self.file, self.line) if self.file else (origin.file, origin.line)
        return Finding("warning", "episode-failed", message, fix, file, line)


@dataclass
class Session:
    """The trainer's record of one episode: what its environment has returned so far."""

    number: int
    max_turns: int
    is_open: bool = True
    done: bool = False
    observation: tuple[Message, ...] = ()  # the latest observation
    rewards: list[float] = field(default_factory=list)  # one per turn
    metrics: dict[str, float] = field(default_factory=dict)
    fault: Fault | None = None

    @property
    def ending(self) -> Ending | None:
        """How the episode ended, or None if it can continue."""
        if self.fault:
            return "timed_out" if self.fault.hung else "failed"
        return "done" if self.done else "out_of_turns" if len(self.rewards) >= self.max_turns else None

    @property
    def can_continue(self) -> bool:
        return self.ending is None


class Environments:
    """No process starts before the first episode."""

    def __init__(self, config: EnvironmentConfig, stop: StopRequest) -> None:
        self._config, self.stop = config, stop
        self._channel: Channel | None = None
        self._loading = threading.Lock()
        self._loaded: set[str] = set()
        self._numbers = itertools.count()
        self._warned: set[tuple[object, ...]] = set()
        self._failed_batches = 0
        self.zoom_crops: str | None = None  # overrides zoom's option `crops`, for the controls of an evaluation
        # How the model sees an image of a given size, and how it writes boxes. These are set after the model's
        # config is loaded.
        self.box_syntax: Syntax = "json"
        self.view_of: Callable[[tuple[int, int]], View] = View
        self.report: Callable[[Finding], None] = lambda finding: print(finding, file=sys.stderr)

    @property
    def processes(self) -> list[WorkerProcess]:
        return [channel.process] if (channel := self._channel) else []

    def source_of(self, name: str | None) -> str:
        return self._config.env_classes.get(str(name), str(name))

    def is_zoom(self, example: Example) -> bool:
        return self.source_of(example.env) == ZOOM

    def options_of(self, example: Example) -> dict[str, Any]:
        """The part of env_config that applies to the row's environment."""
        options, names = self._config.env_config, {*BUILT_IN, *self._config.env_classes}
        if example.env in names and all(key in names and isinstance(one, dict) for key, one in options.items()):
            options = options.get(str(example.env), {})
        return options | {"crops": self.zoom_crops} if self.zoom_crops and self.is_zoom(example) else options

    def open(self, starts: Sequence[tuple[Example, int, int]]) -> list[tuple[Example, list[Session]]]:
        """Start `count` episodes for each (row, count, seed).

        Returns each row, with its environment's first messages as the prompt, together with the row's sessions.
        """
        groups, calls = [], []
        for example, count, seed in starts:
            source = self.source_of(example.env)
            with self._loading:
                self._load(source)
            default_turns = BUILT_IN[source].max_turns if source in BUILT_IN else DEFAULT_MAX_TURNS
            turns = self._config.max_turns or default_turns
            groups.append([Session(next(self._numbers), turns) for _ in range(count)])
            calls.append((groups[-1], self._init_call(example, source, turns, seed)))
        results = self._call(calls)
        opened = []
        for (example, _, _), group in zip(starts, groups, strict=True):
            begun = _opened(example, group, results)
            opened.append((_with_media_of(example, begun) if self.is_zoom(example) else begun, group))
        return opened

    def step(self, sessions: Sequence[Session], actions: Sequence[str]) -> None:
        pairs = zip(sessions, actions, strict=True)
        results = self._call([([one], {"method": "step", "action": act}) for one, act in pairs if not one.fault])
        for session in sessions:
            result = results.get(session.number, {"reward": 0.0, "done": False, "messages": []})
            session.rewards.append(result["reward"])
            session.done, session.observation = result["done"], from_chat(result["messages"])

    def end(self, sessions: Sequence[Session]) -> None:
        results = self._call([([one], {"method": "end", "done": one.done}) for one in sessions if one.is_open])
        for session in sessions:
            session.is_open = False
            if (result := results.get(session.number)) and session.rewards:
                session.rewards[-1] += result["reward"]
                session.metrics = result["metrics"]

    def review(self, batch: Sequence[tuple[Example, Session]]) -> None:
        """Warn about the first few kinds of fault.

        Stop the run if all episodes fail in several consecutive batches.
        """
        faults = [(session.fault, example) for example, session in batch if session.fault]
        for fault, example in faults:
            kind = (fault.file, fault.line, fault.line or fault.problem)
            if kind not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(kind)
                self.report(fault.finding(example))
        if batch:
            self._failed_batches = self._failed_batches + 1 if len(faults) == len(batch) else 0
        if self._failed_batches >= _MAX_FAILED_BATCHES:
            last = faults[0][0].finding(faults[0][1])
            message = f"Every episode of {self._failed_batches} batches in a row has failed. {last.message}"
            raise RunError("env-broken", message, last.fix, last.file, last.line)

    def close(self) -> None:
        channel, self._channel, self._loaded = self._channel, None, set()
        if channel:
            channel.close()

    def _init_call(self, example: Example, source: str, turns: int, seed: int) -> dict[str, Any]:
        options, row_seed = self.options_of(example), example.columns.get("seed")
        # pandas converts an integer column with missing values to floats.
        if isinstance(row_seed, (int, float)) and math.isfinite(row_seed):
            seed = int(row_seed)
        extras = {"ground_truth": example.answer, **self._image_extras(example), **example.columns}
        extras |= {"max_turns": turns, "seed": seed}
        if source == ZOOM:
            extras["grading"] = {"method": example.method, "answer": example.answer, "box_syntax": self.box_syntax}
        call = {"source": source, "config": options, "extras": extras, "prompt": to_chat(example.messages)}
        return {"method": "init", "seed": seed % 2**32, **call}

    def _image_extras(self, example: Example) -> dict[str, Any]:
        """The sizes and frames of the row's first image, under the names that reward files get."""
        first = next((media for media in example.media if media.kind == "image"), None)
        if first is None:
            return dict.fromkeys(("image_size", "resized_size", "image_view"))
        view = image_view_of(self.view_of(verify_image(first, example.origin)))
        return {"image_size": view["image_size"], "resized_size": view["resized_size"], "image_view": view}

    def _load(self, source: str) -> None:
        if source in self._loaded:
            return
        if source in ("gymnasium", "visgym") and not importlib.util.find_spec("gymnasium"):
            fix = "Run `pip install gymnasium`, or install VisGym, which replaces that package."
            raise MissingDependency("dependency-missing", "The package gymnasium is not installed.", fix)
        self._channel = self._channel or Channel(self.stop)
        limit = max(_LOAD_SECONDS, self._config.env_timeout)
        try:
            (result,) = self._channel.ask([source], limit, limit, load=source)
        except (TimeoutError, WorkerDied) as error:
            self.close()
            what = "timed out" if isinstance(error, TimeoutError) else f"ended its process with {error}"
            file = str(named[0]) if (named := file_and_class(source)) else None
            fix = "At the top level of the file, keep only imports and definitions."
            raise InputError("env-broken", f"Loading the environment {what}.", fix, file) from error
        raise_errors([Finding(**result["failure"])] if result else [])
        self._loaded.add(source)

    def _call(self, calls: Sequence[tuple[list[Session], dict[str, Any]]]) -> dict[int, dict[str, Any]]:
        """The results by session number.

        A session that fails has no result: its `fault` is set, and it is closed.
        """
        sessions = [session for receivers, _ in calls for session in receivers]
        results = {}
        for session, result in zip(sessions, self._ask(calls) if calls else (), strict=True):
            if "fault" in result:
                session.fault, session.is_open = session.fault or Fault(**result["fault"]), False
            else:
                results[session.number] = result
        return results

    def _ask(self, calls: Sequence[tuple[list[Session], dict[str, Any]]]) -> list[dict[str, Any]]:
        limit, by_number = (
            self._config.env_timeout,
            [([one.number for one in group], call) for group, call in calls],
        )
        numbers = [number for group, _ in by_number for number in group]
        if channel := self._channel:
            try:
                return channel.ask(numbers, limit, limit + _SLACK_SECONDS, calls=by_number)
            except (TimeoutError, WorkerDied):
                if channel is self._channel:
                    self.close()
        return [{"fault": {"problem": "the process that runs the environments died or hung"}}] * len(numbers)


def _opened(example: Example, sessions: Sequence[Session], results: dict[int, dict[str, Any]]) -> Example:
    openings = [(one, results[one.number]["messages"]) for one in sessions if not one.fault]
    first = openings[0][1] if openings else None
    for session, messages in openings:
        if messages != first:
            session.fault = Fault(UNEQUAL_STARTS)
        elif first is None and example.question == STUB_PROMPT:
            session.fault = Fault("neither init nor the row provides a prompt (is --data_file_paths missing?)")
    return example if first is None else replace(example, messages=from_chat(first))


def _with_media_of(row: Example, opened: Example) -> Example:
    """Puts the row's own files back, so that saved rollouts hold their paths and not copies of large images."""
    own = iter(row.media)
    messages = tuple(
        Message(message.role, tuple(part if isinstance(part, str) else next(own) for part in message.parts))
        for message in opened.messages
    )
    return replace(opened, messages=messages)
