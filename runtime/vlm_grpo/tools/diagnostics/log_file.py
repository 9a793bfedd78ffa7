"""Reads a log of any length in one pass. The log may have colours, line prefixes and progress bars."""

import gzip
import io
import json
import re
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from vlm_grpo.core.files import text_encoding, unreadable
from vlm_grpo.core.findings import Finding, InputError, describe
from vlm_grpo.tools.diagnostics import metric_lines, signatures
from vlm_grpo.tools.diagnostics.error_lines import ErrorReader
from vlm_grpo.tools.diagnostics.metric_lines import HUGGING_FACE, StepReader, flattened
from vlm_grpo.training.health.history import History

MAX_STATE_BYTES = 256 * 2**20
_CHUNK = 2**20
_LONGEST_LINE = 2**16  # only the end of a longer line is kept, because progress bars come first
_LONGEST_MESSAGE = 2000
_ANSI = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]|[\x00\ufeff]")
_RAY_ACTOR = re.compile(r"\([\w.:\[\]-]{1,80} pid=\d{1,9}(?:, ip=[\w.:]{1,45})?\) ?")
# Timestamps, ranks, vLLM's logger, and the labels of srun, pdsh and docker compose.
_PREFIX = re.compile(
    r"(?:\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,Z+:]{0,17}\]? |\[(?:rank|default)\d{1,5}\]: ?| {0,3}\d{1,4}: "
    r"|ERROR \d\d-\d\d \d\d:\d\d:\d\d \[[\w./:]{1,80}\] |[\w.-]{0,40}\d: (?=.*[A-Za-z])|[\w-]{1,40} {1,9}\| ){1,4}"
)
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")
# These are searched for one by one, which is many times faster than a single pattern with alternatives.
_CUES = (*metric_lines.CUES, *signatures.CUES)
_TRAINING_BAR = re.compile(r"(?<![a-z]: )(?<![a-z]:  )(?<![a-z]:   )(?<!\d)\d{1,3}%\|[^|]{0,400}\| *\d+/\d+ \[")
_ANY_METRIC = re.compile(
    r"""(?i)((?:reward|loss|score|return|acc)[\w/@]{0,40})['"]?[ \t:=|│]{1,30}(-?\d{1,9}\.\d{1,30})"""
)
_TABLE_ROW = re.compile(r"""(?m)^"?\d{1,12}"?[,;\t] ?"?-?\d[-+.\deE",;\t ]{0,2000}\r?$""")
_CHUNKS_SEARCHED = 8  # for metrics of an unknown format


def read_log(path: Path) -> History:
    history = History(path)
    try:
        with path.open("rb", buffering=_CHUNK) as file, _as_text(file, path) as stream:
            head = stream.read(_CHUNK)
            if _is_trainer_state(head):
                _read_trainer_state(head + stream.read(MAX_STATE_BYTES), history)
            else:
                _scan(_chunks(head, stream), history)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        message = f"The compressed log is truncated or damaged ({describe(error, 120)})."
        raise InputError("not-a-log", message, "Unpack what is left of it with `zcat`.", str(path)) from error
    except OSError as error:
        raise unreadable(path, "log", error) from error
    return history


def _is_trainer_state(head: str) -> bool:
    """ms-swift's JSONL file holds `log_history` too, in its last line."""
    is_jsonl = re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", head)
    return bool(re.match(r'\s*\{\s*"', head)) and '"log_history"' in head and not is_jsonl


def _as_text(file: Any, path: Path) -> IO[str]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    head = file.peek(4096)[:4096]
    encoding = text_encoding(head)
    sample = head.decode(encoding, "replace").replace("\0", "")
    if len(re.findall(r"[\x01-\x07\x0e-\x1a\x1c-\x1f]", sample)) > 0.02 * len(sample):
        fix = "Pass a run folder, a console log, or a metrics file in JSON or JSONL."
        raise InputError("not-a-log", "The file is not text.", fix, str(path))
    return io.TextIOWrapper(file, encoding, errors="replace", newline="")


def _chunks(head: str, stream: IO[str]) -> Iterator[str]:
    """Chunks of text that end at the end of a line or of a progress bar update."""
    text = head
    while more := stream.read(_CHUNK):
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        yield text[:end]
        text = text[end:][-_LONGEST_LINE:] + more
    yield text


def _scan(chunks: Iterator[str], history: History) -> None:
    steps, errors = StepReader(history), ErrorReader(str(history.path))
    number, has_metrics = 1, False
    for index, chunk in enumerate(chunks):
        seen = 0
        for start, raw in _lines_to_read(chunk, lambda: bool(steps.block) or errors.wants_every_line):
            steps.bar = _last_bar(chunk, seen, start + len(raw)) or steps.bar
            number, seen = number + chunk.count("\n", seen, start), start
            actor_name, text = _without_prefixes(raw[-_LONGEST_LINE:])
            if text and not steps.read(text, actor_name, number):
                errors.read(
                    text[:_LONGEST_MESSAGE], number, steps.block.line if steps.block else steps.last_step_line
                )
        steps.bar = _last_bar(chunk, seen, len(chunk)) or steps.bar
        number += chunk.count("\n", seen)
        if not (history.steps or has_metrics) and index < _CHUNKS_SEARCHED:
            has_metrics = _holds_metrics(chunk)
    steps.close()
    history.events += errors.findings(steps.last_step_line)
    if has_metrics and not history.steps:
        message = "The log holds metrics, but no step could be read. Its format is unknown, or it has no reward."
        fix = (
            "Pass a GRPO log of vlm-grpo, VLM-R1, TRL, EasyR1, verl, ms-swift or XTuner. Or write a JSONL "
            'file with "step", "reward" and "rewards/NAME" on each line.'
        )
        history.events.append(Finding("warning", "log-format-unknown", message, fix, str(history.path)))


def _holds_metrics(text: str) -> bool:
    """A table of numbers, or one metric with several values. Printed settings have one value each."""
    names = Counter(name.lower() for name, _ in set(_ANY_METRIC.findall(text)))
    return max(names.values(), default=0) >= 3 or len(_TABLE_ROW.findall(text)) >= 3


def _lines_to_read(chunk: str, wants_all: Callable[[], bool]) -> Iterator[tuple[int, str]]:
    """Yields (offset, line) for each line that contains a cue, and for every line while `wants_all()` is true.

    Most of a long log is therefore never split into lines.
    """
    text, position = chunk.replace("\r", "\n"), 0
    cues = sorted(match.start() for cue in _CUES if cue in text for match in re.finditer(re.escape(cue), text))
    while position < len(text):
        if not wants_all():
            if (index := bisect_left(cues, position)) == len(cues):
                return
            position = text.rfind("\n", 0, cues[index]) + 1
        end = text.find("\n", position) % (len(text) + 1)  # the end of the text, if there is no newline
        yield position, text[position:end]
        position = end + 1


def _last_bar(chunk: str, start: int, end: int) -> str:
    """Hugging Face's training bar is the one without a caption."""
    while (end := chunk.rfind("%|", start, end)) >= 0:
        if (bar := _TRAINING_BAR.search(chunk, max(0, end - 3), end + 450)) and bar.start() < end:
            return bar[0]
    return ""


def _without_prefixes(raw: str) -> tuple[str, str]:
    """Returns the Ray actor that printed the line, and the line without colours and prefixes."""
    text, actor_name = _ANSI.sub("", raw).replace("\xa0", " "), ""
    if actor := _RAY_ACTOR.search(text):
        actor_name, text = actor[0].strip(), _REPEATED.sub("", text[actor.end() :])
    prefix = _PREFIX.match(text)
    return actor_name, text[prefix.end() if prefix else 0 :].rstrip()


def _read_trainer_state(text: str, history: History) -> None:
    try:
        state = json.loads(text)
        for record in state["log_history"]:
            history.add(int(record["step"]), dict(flattened(record)))
        history.trainer, history.finished = HUGGING_FACE, 0 < int(state.get("max_steps", 0)) <= history.last_step
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        message = f"This is not a complete trainer_state.json of at most {MAX_STATE_BYTES >> 20} MiB: "
        fix = "Pass the console log, or an earlier checkpoint's file."
        raise InputError("not-a-log", f"{message}{describe(error, 120)}.", fix, str(history.path)) from error
