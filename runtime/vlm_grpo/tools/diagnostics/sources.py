"""Reads a run's history from a vlm-grpo run folder, another trainer's folder, or a log file."""

import fcntl
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from vlm_grpo.config.yaml_file import read_config
from vlm_grpo.core.files import unreadable
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt
from vlm_grpo.rewards.catalog import metric_name
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.tools.diagnostics.error_lines import explain_crash, without_keys
from vlm_grpo.tools.diagnostics.held_out import has_doubtful_accuracy, without_accuracy
from vlm_grpo.tools.diagnostics.log_file import read_log
from vlm_grpo.tools.diagnostics.metric_lines import flattened
from vlm_grpo.tools.export.stored_json import run_status
from vlm_grpo.training.checkpoints.run_folder import RunFolder
from vlm_grpo.training.health.history import OURS, UNUSED_TASK_REWARD, History, Row, column
from vlm_grpo.training.health.reward_roles import reward_names, roles_in, with_fitted_penalties

_OTHER_TRAINERS_LOGS = (
    *("trainer_state.json", "experiment_log.jsonl", "tracker.jsonl", "logging.jsonl", "v*/logging.jsonl"),
    "checkpoint-*/trainer_state.json",
    *("logs/exp_tracking/tracker.jsonl", "*/logs/exp_tracking/tracker.jsonl", "metrics.jsonl", "*.log"),
)
_REWARD_SETTINGS = ("reward_funcs", "reward_weights", "task_reward")
_STALLED_STEPS, _STALLED_SECONDS = 10, 600


def read_history(path: Path, task_reward: Sequence[str] = ()) -> History:
    """`task_reward` overrides the run's own setting."""
    history = _read(path.expanduser())
    rule = with_fitted_penalties(history.rule, history.steps)
    history.rule = _with_chosen(rule, task_reward, history) if task_reward else rule
    if history.settings:
        scored = _scored_rows(history)
        is_other_task = roles_in(scored, rule).task != roles_in(scored, history.rule).task
        history.held_out = [
            without_accuracy(row) if is_other_task or has_doubtful_accuracy(row, rule) else row
            for row in history.held_out
        ]
    return history


def _scored_rows(history: History) -> list[Row]:
    """A cold start has rewards only for its held-out rows."""
    return history.held_out if history.settings.get("supervised") else history.steps


def _with_chosen(rule: TaskRule, task_reward: Sequence[str], history: History) -> TaskRule:
    names, file = reward_names(_scored_rows(history)), str(history.path)
    if not names:
        history.events.append(UNUSED_TASK_REWARD)
        return rule
    chosen = [name if name in names else metric_name(name) for name in task_reward]
    for name in chosen:
        if name not in names:
            fix = f"{did_you_mean(name, names)}Name one of {', '.join(names)}."
            raise InputError("reward-unknown", f"The run logged no reward {excerpt(name)}.", fix, file)
        if rule.weights.get(name.partition("/")[0], 1) < 0:
            message = f"task_reward {excerpt(name)} has a negative weight, so it is a penalty."
            raise InputError("settings-conflict", message, "Name the reward that a right answer earns.", file)
    return replace(rule, chosen=chosen)


def _read(path: Path) -> History:
    if not path.is_dir():
        return read_log(path)
    if (path / "run.json").exists() or (path / "findings.jsonl").exists():
        return _read_our_folder(RunFolder(path))
    for pattern in _OTHER_TRAINERS_LOGS:
        if found := list(path.glob(pattern)):
            return read_log(max(found, key=lambda file: (file.stat().st_mtime, len(str(file)), file)))
    message = "The folder holds no run: no run.json, no other trainer's metrics file, and no .log file."
    raise InputError("not-a-log", message, "Pass the run's output folder, or its console log.", str(path))


def records_in(path: Path, problems: list[Finding]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of one of our JSONL files. A last line without a newline is still being written."""
    if not path.exists():
        return
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="\n") as stream:
            for number, line in enumerate(stream, start=1):
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if isinstance(record, dict):
                    yield number, record
                elif line.strip() and line.endswith("\n") and all(one.file != str(path) for one in problems):
                    message = "This line is not a JSON object. All such lines in the file are skipped."
                    problems.append(Finding("warning", "bad-json", message, "Remove the line.", str(path), number))
    except OSError as error:
        raise unreadable(path, "log", error) from error


def _read_our_folder(folder: RunFolder) -> History:
    config = folder.path / "config.yaml"
    history = History(folder.path, OURS, finished=bool(run_status(folder.path).get("finished")))
    history.settings = read_config(config).values if config.exists() else {}
    history.rule = TaskRule.of(*(history.settings.get(name) or [] for name in _REWARD_SETTINGS))
    problems: list[Finding] = []
    mark_of_step = "loss" if history.settings.get("supervised") else "reward"
    history.steps = [row for row in _rows(folder.metrics, problems) if mark_of_step in row]
    history.held_out = list(_rows(folder.validation, problems))
    history.is_running = is_running = _is_locked(folder.path / ".lock")
    history.events = _recorded(history, is_running, problems) + problems
    has_ended = any(event.level == "error" or event.code == "interrupted" for event in history.events)
    if is_running:
        history.events += _stalled(history, folder)
    elif not (history.finished or has_ended or history.settings.get("debug_rollout")) and history.steps:
        message = f"The run ends at step {history.last_step}, unfinished and with no error on record."
        fix = (
            "If the run is not active on another machine, it was killed. "
            "See `dmesg` or the scheduler's log, then resume."
        )
        history.events.append(Finding("warning", "run-stopped", message, fix))
    return history


def _rows(path: Path, problems: list[Finding]) -> Iterator[Row]:
    rows = (dict(flattened(record)) for _, record in records_in(path, problems))
    return (row | {"step": int(row["step"])} for row in rows if math.isfinite(row.get("step", math.nan)))


def _recorded(history: History, is_running: bool, problems: list[Finding]) -> list[Finding]:
    """A resumed run keeps its earlier findings, so an error counts only if the run has not continued since."""
    errors: list[Finding] = []
    warnings: dict[str, Finding] = {}
    for _, record in records_in(history.path / "findings.jsonl", problems):
        code, message, fix = (without_keys(str(record.get(name, ""))) for name in ("code", "message", "fix"))
        finding = Finding("warning", code, message, fix, record.get("file"), record.get("line"))
        step = record["step"] if isinstance(record.get("step"), int) else history.last_step
        # A step beyond the log's end belongs to a run that was since resumed from an earlier checkpoint.
        is_last = 0 <= step - history.last_step <= 1 and not (history.finished or is_running)
        if record.get("level") == "warning":
            warnings.setdefault(code, finding)
        elif record.get("level") == "error" and is_last and code == "interrupted":
            errors, warnings[code] = [], finding
        elif record.get("level") == "error" and is_last:
            error = replace(finding, level="error")
            errors += [*(explain_crash(error) if code in ("crash", "rank-crashed") else []), error]
    # The other ranks report a failed rank as lost or stalled, so the failed rank's own error is listed first.
    errors.sort(key=lambda error: error.code in ("rank-lost", "rank-stalled"))
    return [*dict.fromkeys(errors), *warnings.values()]


def _is_locked(path: Path) -> bool:
    """Uses flock directly, because filelock would write to the folder."""
    try:
        with path.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _stalled(history: History, folder: RunFolder) -> list[Finding]:
    if not (seconds := column(history.steps[-50:], "time/step")):
        return []
    silence = time.time() - max(path.stat().st_mtime for path in (folder.metrics, folder.path / ".lock"))
    if silence < max(_STALLED_SECONDS, _STALLED_STEPS * median(seconds)):
        return []
    message = (
        f"No step has finished for {silence / 60:.0f} minutes, although a step usually takes "
        f"{median(seconds):.1f} s."
    )
    fix = "Unless the run is validating or saving, it is stuck. `py-spy dump --pid PID` shows where."
    return [Finding("warning", "run-stalled", message, fix)]
