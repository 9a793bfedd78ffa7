"""Training from Python."""

import base64
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_grpo.checkpoints.checksums import file_checksum
from vlm_grpo.config.resolve import resolve_values
from vlm_grpo.cpu_threads import limit_spin_waiting
from vlm_grpo.data.images import to_rgb
from vlm_grpo.findings import Failure, InputError
from vlm_grpo.rewards.catalog import FUNCTION_FILE
from vlm_grpo.session import RunResult, run_training
from vlm_grpo.tracking.console import Console

__all__ = ["Failure", "RunResult", "train"]

Rows = Iterable[Mapping[str, Any]]


def train(
    *,
    rows: Rows | None = None,
    val_rows: Rows | None = None,
    reward_funcs: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] | None = None,
    **settings: Any,
) -> RunResult:
    """`vlm-grpo train`, with its flags as keywords. Raises Failure, whose `findings` say what went wrong.

    `rows` and `val_rows` stand in for files: dicts in any row form, with images as paths, bytes or PIL images.
    A reward may be a function, called as one in a reward file is, but in this process, with no time limit.
    """
    rewards = (
        [reward_funcs] if isinstance(reward_funcs, str) or callable(reward_funcs) else list(reward_funcs or [])
    )
    names = [one if isinstance(one, str) else f"{FUNCTION_FILE}:{_name_of(one)}" for one in rewards]
    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()
    }
    values |= {"reward_funcs": names} if names else {}
    limit_spin_waiting()
    console = Console()
    with ExitStack() as written:
        for given, files, images in (
            (rows, "data_file_paths", "image_folders"),
            (val_rows, "val_file_paths", "val_image_folders"),
        ):
            if given is not None:
                if files in values:
                    raise InputError("settings-conflict", f"Both rows and {files} are given.", "Keep one of them.")
                run = _run_folder({files: ["rows.jsonl"]} | values)
                path = written.enter_context(_rows_file(given, run, files.partition("_")[0]))
                values = {images: [os.getcwd()], **values, files: [str(path)]}
        resolved = resolve_values(values)
        for finding in resolved.findings:
            console.report(finding)
        functions = {name: one for name, one in zip(names, rewards, strict=True) if callable(one)}
        return run_training(replace(resolved, functions=functions), console)


def _run_folder(values: dict[str, Any]) -> Path:
    if not values.get("output_dir"):  # a config may name it
        resolved = resolve_values(values)
        resolved.require("output_dir")
        values = {"output_dir": resolved.settings.output_dir}
    return Path(values["output_dir"]).expanduser().resolve()


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


@contextmanager
def _rows_file(rows: Rows, run: Path, kind: str) -> Iterator[Path]:
    """In the run folder, where `eval` and `report` find it. Its name follows its content, so none is replaced."""
    folder = run / "rows"
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".{kind}-{os.getpid()}.partial"
    try:
        with path.open("w", encoding="utf-8") as stream:
            stream.writelines(json.dumps(dict(row), default=_as_json) + "\n" for row in rows)
        path = path.replace(folder / f"{kind}-{file_checksum(path)[:12]}.jsonl")
        yield path
    finally:
        if path.suffix == ".partial" or not (run / "run.json").exists():  # the run was refused before it began
            path.unlink(missing_ok=True)
            for empty in itertools.takewhile(lambda one: one.is_dir() and not any(one.iterdir()), made):
                empty.rmdir()


def _as_json(value: Any) -> Any:
    if isinstance(value, Image.Image):
        file = io.BytesIO()
        to_rgb(value).save(file, "png")
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return value.tolist() if hasattr(value, "tolist") else str(value)
