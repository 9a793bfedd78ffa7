"""Training from Python."""

import base64
import io
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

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
    with tempfile.TemporaryDirectory() as folder:
        for given, files, images in (
            (rows, "data_file_paths", "image_folders"),
            (val_rows, "val_file_paths", "val_image_folders"),
        ):
            if given is not None:
                if files in values:
                    raise InputError("settings-conflict", f"Both rows and {files} are given.", "Keep one of them.")
                values = {images: ["."], **values, files: [_written(given, Path(folder, f"{files}.jsonl"))]}
        resolved = resolve_values(values)
        for finding in resolved.findings:
            console.report(finding)
        functions = {name: one for name, one in zip(names, rewards, strict=True) if callable(one)}
        return run_training(replace(resolved, functions=functions), console)


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _written(rows: Rows, path: Path) -> str:
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(dict(row), default=_as_json) + "\n" for row in rows)
    return str(path)


def _as_json(value: Any) -> Any:
    if isinstance(value, Image.Image):
        file = io.BytesIO()
        to_rgb(value).save(file, "png")
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return value.tolist() if hasattr(value, "tolist") else str(value)
