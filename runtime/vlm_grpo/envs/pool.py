"""The trainer's end of the environments: many episodes, a turn at a time."""

import importlib.util
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.example import Example, Message
from vlm_grpo.data.generated import STUB_PROMPT
from vlm_grpo.envs.catalog import BUILT_IN, MOST_DEFAULT_TURNS, file_and_class
from vlm_grpo.envs.messages import from_chat, to_chat
from vlm_grpo.envs.supervisor import GRACE_SECONDS
from vlm_grpo.findings import Finding, InputError, MissingDependency, RunError, raise_errors
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.rewards.process import RewardProcess, WorkerDied

_LOAD_SECONDS = 300.0
_SLACK_SECONDS = 120.0  # for the supervisor's own work
_WARNINGS = 5
_HOPELESS_BATCHES = 5
Ending = Literal["done", "out_of_turns", "out_of_tokens", "failed", "timed_out"]
UNEQUAL_STARTS = "init gave other messages than for the rest of its group"


@dataclass(frozen=True)
class Fault:
    problem: str
    hung: bool = False
    file: str | None = None
    line: int | None = None

    def finding(self, example: Example) -> Finding:
        fix = "Mend it, or raise --env_timeout." if self.hung else "Try it with scripts/try_environment.sh."
        if self.problem == UNEQUAL_STARTS:
            fix = 'Draw every random choice of init from extras["seed"].'
        origin = example.origin
        message = f"An episode of {origin} was lost: {self.problem.rstrip('.')}."
        file, line = (self.file, self.line) if self.file else (origin.file, origin.line)
        return Finding("warning", "episode-failed", message, fix, file, line)


@dataclass
class Session:
    """One episode's environment, and what it has said so far."""

    number: int
    max_turns: int
    is_open: bool = True
    done: bool = False
    observation: tuple[Message, ...] = ()  # the latest
    rewards: list[float] = field(default_factory=list)  # one a turn
    metrics: dict[str, float] = field(default_factory=dict)
    fault: Fault | None = None

    @property
    def ending(self) -> Ending | None:
        """None while it could go on."""
        if self.fault:
            return "timed_out" if self.fault.hung else "failed"
        return "done" if self.done else "out_of_turns" if len(self.rewards) >= self.max_turns else None

    @property
    def goes_on(self) -> bool:
        return self.ending is None


class Environments:
    """No process starts before the first episode."""

    def __init__(self, settings: Settings, stop: StopRequest) -> None:
        self._settings, self._stop = settings, stop
        self._process: RewardProcess | None = None
        self._loaded: set[str] = set()
        self._numbers = itertools.count()
        self._warned: set[tuple[object, ...]] = set()
        self._hopeless = 0
        self.report: Callable[[Finding], None] = lambda finding: print(finding, file=sys.stderr)

    @property
    def processes(self) -> list[RewardProcess]:
        return [self._process] if self._process else []

    def source_of(self, name: str | None) -> str:
        return self._settings.env_classes.get(str(name), str(name))

    def open(self, starts: Sequence[tuple[Example, int, int]]) -> list[tuple[Example, list[Session]]]:
        """For each row, count and seed: the row with its environment's first messages, and that many sessions."""
        groups, calls = [], []
        for example, count, seed in starts:
            source = self.source_of(example.env)
            self._load(source)
            usual = BUILT_IN[source].max_turns if source in BUILT_IN else MOST_DEFAULT_TURNS
            turns = self._settings.max_turns or usual
            groups.append([Session(next(self._numbers), turns) for _ in range(count)])
            calls.append((groups[-1], self._init_call(example, source, turns, seed)))
        results = self._call(calls)
        return [(_opened(start[0], group, results), group) for start, group in zip(starts, groups, strict=True)]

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
        """Warn of the first few kinds of fault, and stop a run in which nothing else happens."""
        faults = [(session.fault, example) for example, session in batch if session.fault]
        for fault, example in faults:
            kind = (fault.file, fault.line, fault.line or fault.problem)
            if kind not in self._warned and len(self._warned) < _WARNINGS:
                self._warned.add(kind)
                self.report(fault.finding(example))
        if batch:
            self._hopeless = self._hopeless + 1 if len(faults) == len(batch) else 0
        if self._hopeless >= _HOPELESS_BATCHES:
            last = faults[0][0].finding(faults[0][1])
            message = f"Every episode of {self._hopeless} batches in a row has failed. {last.message}"
            raise RunError("env-broken", message, last.fix, last.file, last.line)

    def close(self) -> None:
        if self._process:
            self._process.close(grace=2 * GRACE_SECONDS)
        self._process, self._loaded = None, set()

    def _init_call(self, example: Example, source: str, turns: int, seed: int) -> dict[str, Any]:
        config, own = self._settings.env_config, example.columns.get("seed")
        names = {*BUILT_IN, *self._settings.env_classes}
        if example.env in names and all(key in names and isinstance(one, dict) for key, one in config.items()):
            config = config.get(str(example.env), {})
        if isinstance(own, (int, float)) and math.isfinite(own):  # pandas makes floats of a column with gaps
            seed = int(own)
        extras = {"ground_truth": example.answer, **example.columns, "max_turns": turns, "seed": seed}
        call = {"source": source, "config": config, "extras": extras, "prompt": to_chat(example.messages)}
        return {"method": "init", "seed": seed % 2**32, **call}

    def _load(self, source: str) -> None:
        if source in self._loaded:
            return
        if source in ("gymnasium", "visgym") and not importlib.util.find_spec("gymnasium"):
            fix = "Run `pip install gymnasium`, or install VisGym, which replaces that package."
            raise MissingDependency("dependency-missing", "The package gymnasium is not installed.", fix)
        self._process = self._process or RewardProcess(self._stop, "vlm_grpo.envs.supervisor")
        try:
            self._process.ask(max(_LOAD_SECONDS, self._settings.env_timeout), load=source)
        except RunError as error:
            raise_errors(error.findings)
        except (TimeoutError, WorkerDied) as error:
            self.close()
            what = "did not end" if isinstance(error, TimeoutError) else f"ended its process with {error}"
            file = str(named[0]) if (named := file_and_class(source)) else None
            fix = "Do no more than import at the top of the file."
            raise InputError("env-broken", f"Loading the environment {what}.", fix, file) from error
        self._loaded.add(source)

    def _call(self, calls: Sequence[tuple[list[Session], dict[str, Any]]]) -> dict[int, dict[str, Any]]:
        """Results by session. A session without one has its fault instead, and is closed."""
        sessions = [session for receivers, _ in calls for session in receivers]
        results = {}
        for session, result in zip(sessions, self._ask(calls, len(sessions)) if calls else (), strict=True):
            if "fault" in result:
                session.fault, session.is_open = session.fault or Fault(**result["fault"]), False
            else:
                results[session.number] = result
        return results

    def _ask(self, calls: Sequence[tuple[list[Session], dict[str, Any]]], count: int) -> list[dict[str, Any]]:
        limit = self._settings.env_timeout
        if self._process:
            try:
                self._process.send(limit, calls=[([s.number for s in group], call) for group, call in calls])
                return [self._process.receive(limit + _SLACK_SECONDS) for _ in range(count)]
            except (TimeoutError, WorkerDied):
                self.close()
        return [{"fault": {"problem": "the process that runs the environments was lost"}}] * count


def _opened(example: Example, sessions: Sequence[Session], results: dict[int, dict[str, Any]]) -> Example:
    openings = [(one, results[one.number]["messages"]) for one in sessions if not one.fault]
    first = openings[0][1] if openings else None
    for session, messages in openings:
        if messages != first:
            session.fault = Fault(UNEQUAL_STARTS)
        elif first is None and example.question == STUB_PROMPT:
            session.fault = Fault("neither init nor the row gives a prompt (is --data_file_paths missing?)")
    return example if first is None else replace(example, messages=from_chat(first))
