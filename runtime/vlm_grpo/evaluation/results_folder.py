"""The folder of an evaluation: each row's result as it comes, and what produced them. No torch."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlm_grpo import __version__
from vlm_grpo.checkpoints.manifest import FORMAT_VERSION, require_known_version
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.example import Origin
from vlm_grpo.data.jsonl import parse_json
from vlm_grpo.envs.catalog import file_and_class
from vlm_grpo.evaluation.predictions import Prediction
from vlm_grpo.evaluation.request import PLACEMENT, USED
from vlm_grpo.evaluation.saved import read_ours
from vlm_grpo.export.stored_json import optional_object
from vlm_grpo.export.written import sampled_digest
from vlm_grpo.files import write_atomically
from vlm_grpo.findings import InputError, excerpt
from vlm_grpo.rewards.catalog import plugin_name

SUMMARY = "evaluation.json"
MODEL, BASELINE = "predictions.jsonl", "baseline.jsonl"
START_AGAIN = "Choose another --output_dir, or pass --overwrite_output_dir to start again."
# Rows are compared one by one, and the model by its files, so both may move.
_MAY_CHANGE = PLACEMENT | {
    *("model_name_or_path", "data_file_paths", "image_folders", "val_file_paths", "val_image_folders"),
    *("val_max_rows", "reward_timeout", "reward_plugin_timeout", "judge_timeout", "judge_retries", "env_timeout"),
}
_PACKAGES = ("torch", "transformers", "vllm", "pycocotools", "math-verify")


class ResultsFolder:
    """Without a path it keeps nothing, so callers have no special case."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._summary: dict[str, Any] = {"format_version": FORMAT_VERSION, "sources": {}}

    @contextmanager
    def opened(self, overwrite: bool, inputs: Sequence[str]) -> Iterator[None]:
        if self.path is None:
            yield
            return
        ours = [self.path / name for name in (SUMMARY, MODEL, BASELINE)]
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
                raise self._in_use(f"The folder holds {foreign[0].name}, which vlm-grpo did not write.")
            yield
        finally:
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    def finished_rows(self, name: str, source: dict[str, Any]) -> list[Prediction]:
        """What an earlier call got from the same source. Changes nothing, but for a line that a crash tore."""
        earlier = self._summary["sources"].get(name)
        if self.path is None or earlier is None or not (self.path / name).exists():
            return []
        source = json.loads(json.dumps(source))
        if changed := [key for key in source if key in earlier and earlier[key] != source[key]]:
            key = changed[0]
            message = f"These results have {key} {excerpt(earlier[key])}, and now it is {excerpt(source[key])}."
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
            for file in {MODEL, BASELINE} - self._summary["sources"].keys():  # only now, with something to save
                (self.path / file).unlink(missing_ok=True)
            self._summary["sources"][name] = source
            self.summarize()
        with (self.path / name).open("a", encoding="utf-8") as stream:
            stream.writelines(json.dumps(one.model_dump(exclude_none=True)) + "\n" for one in predictions)
            stream.flush()
            os.fsync(stream.fileno())

    def replace(self, name: str, origin: str, predictions: Sequence[Prediction]) -> None:
        """For replies that are saved elsewhere. Those that a model wrote here are not given up unasked."""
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
    """All that decides a row's result, apart from the row."""
    folder = Path(model).expanduser()
    weights = sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])
    plugins = [plugin.path for plugin in map(plugin_name, settings.reward_funcs) if plugin]
    sources = map(file_and_class, [settings.env or "", *settings.env_classes.values()])
    environments = [source[0] for source in sources if source]
    template = [Path(settings.chat_template).expanduser()] if settings.chat_template else []
    return {
        "model": f"weights {sampled_digest(weights)}" if weights else model,
        **settings.model_dump(include=USED - _MAY_CHANGE),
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
