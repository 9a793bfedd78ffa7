"""The output folder of an evaluation: each row's result, and what produced the results. No torch."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlm_grpo import __version__
from vlm_grpo.config.episode_settings import file_and_class
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.files import FORMAT_VERSION, require_known_version, write_atomically
from vlm_grpo.core.findings import InputError, excerpt
from vlm_grpo.data.example import Origin
from vlm_grpo.data.jsonl import parse_json
from vlm_grpo.rewards.catalog import REWARD_NAMES, plugin_name
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.tools.evaluation.predictions import Prediction, box_method
from vlm_grpo.tools.evaluation.request import PLACEMENT, USED
from vlm_grpo.tools.evaluation.saved import read_ours
from vlm_grpo.tools.export.destination import sampled_digest
from vlm_grpo.tools.export.stored_json import optional_object

SUMMARY = "evaluation.json"
MODEL, BASELINE = "predictions.jsonl", "baseline.jsonl"
WITHOUT_TOOL, RANDOM_CROP = "without_tool.jsonl", "random_crop.jsonl"
_RESULTS = (MODEL, BASELINE, WITHOUT_TOOL, RANDOM_CROP)
START_AGAIN = "Choose another --output_dir, or pass --overwrite_output_dir to start again."
# These settings may change on resume. The rows and the model are compared by content, so their paths may change.
_MAY_CHANGE_ON_RESUME = PLACEMENT | {
    *("model_name_or_path", "data_file_paths", "image_folders", "val_file_paths", "val_image_folders"),
    *("val_max_rows", "reward_timeout", "reward_plugin_timeout", "judge_timeout", "judge_retries", "env_timeout"),
}
_PACKAGES = ("torch", "transformers", "vllm", "pycocotools", "math-verify")


class ResultsFolder:
    """If `path` is None, nothing is saved, so callers need no special case."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._summary: dict[str, Any] = {"format_version": FORMAT_VERSION, "sources": {}}

    @contextmanager
    def opened(self, overwrite: bool, inputs: Sequence[str]) -> Iterator[None]:
        if self.path is None:
            yield
            return
        ours = [self.path / name for name in (SUMMARY, *_RESULTS)]
        if clash := set(map(os.path.realpath, inputs)) & set(map(os.path.realpath, ours)):
            raise self._in_use(f"The results would replace {clash.pop()}, which is an input.")
        is_new, lock = not self.path.exists(), FileLock(self.path / ".evaluation.lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise self._in_use("Another evaluation is writing to this folder.") from error
        except OSError as error:
            raise self._in_use(f"The folder cannot be written ({error.strerror}).") from error
        try:
            stored = optional_object(self.path / SUMMARY)
            if isinstance(stored.get("sources"), dict) and isinstance(stored.get("format_version"), int):
                require_known_version(stored["format_version"], self.path / SUMMARY)
                self._summary["sources"] = {} if overwrite else stored["sources"]
            elif foreign := [file for file in ours if file.exists()]:
                raise self._in_use(f"The folder contains {foreign[0].name}, which vlm-grpo did not write.")
            yield
        finally:
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    def finished_rows(self, name: str, source: dict[str, Any]) -> list[Prediction]:
        """The results that an earlier evaluation saved from the same source.

        If a crash left the last line incomplete, that line is removed. Nothing else is changed.
        """
        earlier = self._summary["sources"].get(name)
        if self.path is None or earlier is None or not (self.path / name).exists():
            return []
        source = json.loads(json.dumps(source))
        if changed := [key for key in source if key in earlier and earlier[key] != source[key]]:
            key = changed[0]
            message = (
                f"The saved results have {key} {excerpt(earlier[key])}, "
                f"but this evaluation has {excerpt(source[key])}."
            )
            raise InputError("resume-mismatch", message, START_AGAIN, str(self.path / name))
        rows = []
        with (self.path / name).open("rb+") as stream:
            for number, line in enumerate(iter(stream.readline, b""), start=1):
                origin = Origin(str(self.path / name), number)
                if not line.endswith(b"\n"):
                    stream.truncate(stream.tell() - len(line))
                elif line.strip():
                    rows.append(read_ours(parse_json(line, origin), origin))
        return rows

    def append(self, name: str, source: dict[str, Any], predictions: Sequence[Prediction]) -> None:
        if self.path is None:
            return
        if name not in self._summary["sources"]:
            # Old results are deleted only when there are new results to save.
            for file in set(_RESULTS) - self._summary["sources"].keys():
                (self.path / file).unlink(missing_ok=True)
            self._summary["sources"][name] = source
            self.summarize()
        with (self.path / name).open("a", encoding="utf-8") as stream:
            stream.writelines(json.dumps(one.model_dump(exclude_none=True)) + "\n" for one in predictions)
            stream.flush()
            os.fsync(stream.fileno())

    def replace(self, name: str, origin: str, predictions: Sequence[Prediction]) -> None:
        """Store replies from another file. Replacing results from another source needs --overwrite_output_dir."""
        source = {"model": f"saved in {os.path.realpath(origin)}"}
        self.finished_rows(name, source)
        self._summary["sources"].pop(name, None)
        self.append(name, source, predictions)

    def summarize(self, **fields: Any) -> None:
        if self.path is not None:
            summary = self._summary | {"versions": _versions(), **fields}
            write_atomically(self.path / SUMMARY, json.dumps(summary, indent=1) + "\n")

    def _in_use(self, message: str) -> InputError:
        return InputError("output-dir-in-use", message, "Choose another --output_dir.", str(self.path))


def source_of(model: str, settings: Settings) -> dict[str, Any]:
    """Everything that determines a row's result, except the row itself."""
    folder = Path(model).expanduser()
    weights = sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])
    plugins = [plugin.path for plugin in map(plugin_name, settings.reward_funcs) if plugin]
    sources = map(file_and_class, [settings.env or "", *settings.env_classes.values()])
    environments = [source[0] for source in sources if source]
    template = [Path(settings.chat_template).expanduser()] if settings.chat_template else []
    return {
        "model": f"weights {sampled_digest(weights)}" if weights else model,
        **settings.model_dump(include=USED - _MAY_CHANGE_ON_RESUME),
        "reward, environment and template files": sampled_digest(
            [file for file in plugins + environments + template if file.is_file()]
        ),
    }


def _versions() -> dict[str, str]:
    versions = {"vlm-grpo": __version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


# Support for scores from earlier releases, in which any reward from a file could mark a reply as correct.


def mark_by_task_reward(predictions: Sequence[Prediction], rule: TaskRule) -> None:
    """Keep a reply marked as correct only if the task's reward found it correct."""
    pairs = [(one, s) for one in predictions if not one.is_episode for s in one.completions]
    pairs = [(one, sample) for one, sample in pairs if sample.score.judged is None]
    names = list(dict.fromkeys(name for _, sample in pairs for name in sample.score.parts))
    if {name.partition("/")[0] for name in names} <= {*REWARD_NAMES, "overlong"}:
        return
    roles = rule.roles(names)
    for one, sample in pairs:
        score, has_boxes = sample.score, one.boxes or box_method([one.answer or ""])
        marks = [
            value > 0.5 if has_boxes and name.partition("/")[0] in REWARD_NAMES else value >= 1
            for name, value in score.parts.items()
            if roles.is_settled and name in roles.task
        ]
        sample.score = replace(score, correct=score.correct and bool(marks) and all(marks), judged=bool(marks))
