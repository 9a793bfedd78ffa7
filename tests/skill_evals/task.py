"""What a task is, and what the checkers share."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import yaml
from vlm_grpo.config.components import DataConfig
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.resolver.resolve import resolve

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command

MODEL = "Qwen/Qwen2.5-VL-3B-Instruct"
_LAUNCHERS = (
    "vlm-grpo",
    "torchrun",
    "python",
    "python3",
    "accelerate",
    "deepspeed",
    "llamafactory-cli",
    "swift",
    "trl",
)
_MAKE_OUTPUT = 'while (($#)); do [[ $1 == --output_dir && $2 != /* ]] && mkdir -p "$2"; shift; done'


@dataclass(frozen=True)
class Task:
    """Its functions run in the task's working directory."""

    request: str
    lay_out: Callable[[], None]
    check: Callable[[], None]  # raises Unmet
    kept: tuple[str, ...] = ()  # globs of the inputs that must not change


class Unmet(Exception):
    pass


def require(holds, complaint):
    if not holds:
        raise Unmet(complaint)


def require_values(settings, **wanted):
    wrong = {name: getattr(settings, name) for name, value in wanted.items() if getattr(settings, name) != value}
    require(not wrong, f"settings are {wrong}, not { ({name: wanted[name] for name in wrong}) }")


@contextlib.contextmanager
def inside(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(dedent(text).lstrip("\n"))


def write_run(**values):
    usual = {"model_name_or_path": MODEL, "data_file_paths": "train.jsonl", "image_folders": "images"}
    write("run.yaml", yaml.safe_dump(usual | {"output_dir": "runs/first"} | values, sort_keys=False))


def change_run(**values):
    write("run.yaml", yaml.safe_dump(yaml.safe_load(Path("run.yaml").read_text()) | values))


def run_settings():
    return resolve(["--config", "run.yaml"]).settings


def examples_of(settings, resampled=False):
    with contextlib.closing(open_training_rows(DataConfig.of(settings))) as rows:
        return list(rows.resampled(0) if resampled else rows)


def require_clean_data():
    result = command("check", "--data_only", config="run.yaml")
    require(result.status == 0 and "rows-skipped" not in result.codes(), f"check says: {result.stderr}")


def write_pictured_rows(question, answers, name="train.jsonl"):
    Path("images").mkdir(exist_ok=True)
    names = [picture(Path(f"images/{n}.png"), n).name for n in range(len(answers))]
    write_jsonl(Path(name), [row(f"<image>{question}", a, image=n) for a, n in zip(answers, names, strict=True)])


class Launch(list):
    """The words of a command, and the environment variables that it would get."""

    def __init__(self, record):
        words, variables = record.split("\0\2\0")
        super().__init__(words.split("\0"))
        self.environment = dict(one.split("=", 1) for one in variables.split("\0") if one)
        del self.environment["PATH"], self.environment["HOME"]


def commands_of(script):
    """What a launch script would start. It runs with stand-ins that note their arguments and make --output_dir.

    The files that the script makes are removed, so that a second check finds the same.
    """
    require(Path(script).is_file(), f"there is no {script}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        for name in _LAUNCHERS:
            record = f"printf '%s\\0' {name} \"$@\" $'\\2'; env -0; printf '\\1\\0'"
            Path(folder, name).write_text(f"#!/bin/bash\n{{ {record}; }} >>'{log}'\n{_MAKE_OUTPUT}\n")
            Path(folder, name).chmod(0o755)
        variables = {"PATH": f"{folder}:/usr/bin:/bin", "HOME": folder}
        before = set(Path().rglob("*"))
        subprocess.run(["bash", script], env=variables, capture_output=True, timeout=60, stdin=subprocess.DEVNULL)
        for made in sorted(set(Path().rglob("*")) - before, reverse=True):
            made.rmdir() if made.is_dir() else made.unlink()
        return [Launch(record) for record in log.read_text().split("\0\1\0")[:-1]]


def training_arguments(words):
    """The settings that a command gives to our trainer, or None if it does something else."""
    if "vlm_grpo.train" in words:
        return words[words.index("vlm_grpo.train") + 1 :]
    for program in {"vlm-grpo", "vlm_grpo"} & set(words):
        action, *rest = words[words.index(program) + 1 :] or [""]
        if action == "train" or (action == "launch" and "--execute" in rest):
            return [word for word in rest if word != "--execute"]
    return None


def the_launch(script):
    launches = [words for words in commands_of(script) if training_arguments(words) is not None]
    require(len(launches) == 1, f"{script} starts vlm-grpo's trainer {len(launches)} times")
    return launches[0]
