"""Reads the steps in a console log or a JSONL file, in the format of each supported trainer."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.training.health.history import HELD_OUT, OURS, History, Row, is_supervised_step

HUGGING_FACE = "VLM-R1 or TRL"
SWIFT = "ms-swift"
# A line that contains none of these is skipped, unless it is inside a multi-line step.
CUES = (
    "reward",
    "grad_norm",
    "Step ",
    "step:",
    "Train step",
    "Rollout ",
    "Eval: ",
    '"step"',
    "train_runtime",
    "Final validation",
)

_NUMBER = r"[-+]?(?:\d{1,30}\.?\d{0,30}(?:[eE][-+]?\d{1,3})?|\.?(?:nan|inf|NaN|Infinity))"
_DICT_ITEM = re.compile(
    rf"""['"]([^'"]{{1,120}})['"]: (?:np\.float\d\d\(|tensor\()?['"]?({_NUMBER})(?=['"),}}])"""
)
_PAIR = re.compile(rf"([\w/@.-]{{1,120}}): ?(?:np\.float\d\d\()?({_NUMBER})(?![\w.])")
_SWIFT_STEP = re.compile(r"""['"](?:global_step/max_steps|iteration)['"]: ?['"](\d{1,9})/(\d{1,9})['"]""")
_MEGATRON_STEP = re.compile(r"\biteration {1,9}(\d{1,9})/ {0,9}(\d{1,9}) \|")
_MEGATRON_ITEM = re.compile(rf"\| ([^|:]{{1,120}}): {{1,12}}({_NUMBER}|-?NAN|-?INF) (?=\|)")
_ONE_LINE_STEP = re.compile(r"\bstep:(\d{1,9}) - ")
_OUR_STEP = re.compile(rf"\bstep (\d{{1,9}})/(\d{{1,9}})  reward ({_NUMBER}) \((.{{0,2000}})\)  (std .*)")
_OUR_HELD_OUT = re.compile(rf"\bHeld out, after (\d{{1,9}}) steps: reward ({_NUMBER}) \((.{{0,2000}})\)")
_OUR_FIELD = re.compile(rf"([^\s,]{{1,120}}) ({_NUMBER})(?![\w.:])")
_OUR_FIELDS = {"std": "reward_std", "kl": "kl", "grad": "grad_norm", "length": "completion_length"}
_OUR_FIELDS |= {name: name for name in ("teacher_kl", "skipped_prompts")}
_EASYR1_HEAD = re.compile(r"(?:^|[\]\s])Step (\d{1,9})$")
_XTUNER_HEAD = re.compile(r"(?:Train step|Rollout) (\d{1,9}) (data statistics|finished and timing listed):")
_YAML_ITEM = re.compile(rf"( {{0,20}})([\w@.-]{{1,120}}):(?: ({_NUMBER}))?")
_XTUNER_ITEM = re.compile(rf" ?- ([\w/@.-]{{1,120}}) *: ({_NUMBER})s?")
_BAR = re.compile(r"\| *(\d{1,9})/\d{1,9} \[")
_MAX_UNRELATED_LINES = 20  # other processes write into the middle of a block


@dataclass
class _Block:
    """A step that is printed over several lines."""

    step: int
    line: int
    actor_name: str
    section: str | None  # XTuner's prefix for the names; None for EasyR1's nested YAML
    values: Row = field(default_factory=dict)
    parents: list[tuple[int, str]] = field(default_factory=list)
    unrelated_lines: int = 0

    def take(self, text: str) -> bool:
        if self.section is not None:
            if item := _XTUNER_ITEM.fullmatch(text):
                self.values[self.section + item[1]] = _number(item[2])
        elif item := _YAML_ITEM.fullmatch(text):
            depth = len(item[1])
            self.parents = [*((d, name) for d, name in self.parents if d < depth), (depth, item[2])]
            if item[3]:
                self.values["/".join(name for _, name in self.parents)] = _number(item[3])
        return item is not None


class StepReader:
    def __init__(self, history: History) -> None:
        self._history = history
        self.block: _Block | None = None
        self.bar = ""  # the latest training progress bar, the only place where Hugging Face prints the step
        self.last_step_line = 0
        self._last_bar_step: int | None = None
        self._last_values: Row = {}

    def read(self, text: str, actor_name: str, line: int) -> bool:
        """Returns whether the line was part of a step. `actor_name` is the Ray actor that printed it."""
        if block := self.block:
            if actor_name == block.actor_name and block.take(text):
                block.unrelated_lines = 0
                return True
            block.unrelated_lines += 1
            if block.unrelated_lines > _MAX_UNRELATED_LINES:
                self.close()
        if head := _EASYR1_HEAD.search(text) or _XTUNER_HEAD.search(text):
            self.close()
            section = None if head.re is _EASYR1_HEAD else "response/" if "data" in head[2] else "time/"
            self.block = _Block(int(head[1]), line, actor_name, section, self._timings(int(head[1])))
            return True
        return self._read_json(text, line) or self._read_dict(text, line) or self._read_text_line(text, line)

    def close(self) -> None:
        block, self.block = self.block, None
        if block:
            self._add(block.step, block.values, block.line, "EasyR1" if block.section is None else "XTuner")

    def _timings(self, step: int) -> Row:
        """XTuner prints a step's timings in a block of their own, before its rewards."""
        same = self._last_values.get("step") == step
        return {name: value for name, value in self._last_values.items() if same and name.startswith("time/")}

    def _read_json(self, text: str, line: int) -> bool:
        if not text.startswith('{"'):
            return False
        try:
            record = json.loads(text)
            is_verls = record.keys() == {"step", "data"} and isinstance(record["data"], dict)
            values = dict(flattened(record["data"] | {"step": record["step"]} if is_verls else record))
        except (ValueError, RecursionError):
            return False
        if "log_history" in record:  # ms-swift's last line repeats the whole run
            return True
        if numbers := _SWIFT_STEP.search(text):
            self._add_swift(numbers, values, line)
        elif math.isfinite(values.get("step", math.nan)):
            self._add(int(values["step"]), values, line)
        return bool(numbers) or "step" in values

    def _read_dict(self, text: str, line: int) -> bool:
        body = text[text.find("{") : text.rfind("}") + 1] if "{" in text else ""
        items = _DICT_ITEM.findall(body)
        values = {name: _number(value) for name, value in items}
        if len(items) > 1.5 * len(values):  # a list of many rows, and not a step
            return False
        if "train_runtime" in values:
            self._history.finished = True
        if not values.keys() & {"loss", "learning_rate", "grad_norm", "eval_loss"}:
            return False
        self.close()
        if numbers := _SWIFT_STEP.search(body):
            self._add_swift(numbers, values, line)
            return True
        if math.isfinite(own_step := values.get("step", values.get("global_step", math.nan))):
            self._add(int(own_step), values, line)
            return True
        bar = _BAR.search(self.bar)
        bar_step, step = int(bar[1]) if bar else None, self._history.last_step
        if "eval_loss" not in values:
            if bar_step and bar_step == self._last_bar_step and values | {"step": step} == self._last_values:
                return True  # every node prints the row
            is_restart = bar_step is not None and bar_step < (self._last_bar_step or 0)
            step = max(bar_step or 0, 1 if is_restart else step + 1)  # a fast run's bar lags behind
            self._last_bar_step = bar_step
        if self._add(step, values, line):
            self._history.is_numbered = bar is not None
        return True

    def _read_text_line(self, text: str, line: int) -> bool:
        if match := _ONE_LINE_STEP.search(text):
            self._add(int(match[1]), _pairs(text[match.end() :]), line)
        elif match := _MEGATRON_STEP.search(text):
            self._add_swift(match, {name: _number(value) for name, value in _MEGATRON_ITEM.findall(text)}, line)
        elif match := _OUR_HELD_OUT.search(text):
            scores = _our_rewards(match[3]) | {"reward": _number(match[2])}
            self._history.add(int(match[1]), {HELD_OUT + name: value for name, value in scores.items()})
        elif match := re.search(r"\bFinal validation metrics", text):
            self._history.finished = True
        elif match := _OUR_STEP.search(text):
            values = _our_rewards(match[4])
            values |= {_OUR_FIELDS[n]: _number(v) for n, v in _OUR_FIELD.findall(match[5]) if n in _OUR_FIELDS}
            self._add(int(match[1]), values | {"reward": _number(match[3])}, line, OURS)
            self._history.finished = match[1] == match[2]
        elif match := re.search(r"\bEval: ", text):
            self.close()
            scores = {f"eval/{name}": value for name, value in _pairs(text[match.end() :]).items()}
            self._history.add(self._history.last_step, scores)
        return match is not None

    def _add_swift(self, numbers: re.Match[str], values: Row, line: int) -> None:
        if self._add(int(numbers[1]), values, line, SWIFT):
            self._history.finished = numbers[1] == numbers[2]

    def _add(self, step: int, values: Row, line: int, trainer: str | None = None) -> bool:
        """Returns whether it was a training step."""
        self._last_values = values | {"step": step}
        if is_training := self._history.add(step, values):
            self._history.trainer, self._history.finished = trainer or _trainer_of(values), False
            self.last_step_line = max(self.last_step_line, line)
        return is_training


def flattened(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """The numbers of a JSON object, quoted ones too. JSON has no NaN, so null is read as NaN."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}/")
        elif value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300):
            yield prefix + name, math.nan if value is None else float(value)
        elif isinstance(value, str) and re.fullmatch(_NUMBER, value):
            yield prefix + name, _number(value)


def _trainer_of(values: Row) -> str:
    if "response/rewards/mean" in values:
        return "XTuner"
    if any(name.startswith("reward/") for name in values) and "training/global_step" not in values:
        return "EasyR1"
    if any(name.startswith("critic/") for name in values):
        return "verl"
    return OURS if "distinct_completions" in values or is_supervised_step(values) else HUGGING_FACE


def _our_rewards(text: str) -> Row:
    """The rewards in a progress line. The same list also holds the number of turns, which is skipped."""
    return {f"rewards/{name}": _number(value) for name, value in _OUR_FIELD.findall(text) if name != "turns"}


def _pairs(text: str) -> Row:
    return {name: _number(value) for name, value in _PAIR.findall(text)}


def _number(text: str) -> float:
    return float(text.lower().replace(".nan", "nan").replace(".inf", "inf"))  # as YAML spells them
