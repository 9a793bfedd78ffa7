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

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Failure, InputError
from vlm_grpo.core.processes import limit_spin_waiting
from vlm_grpo.data.images import to_rgb
from vlm_grpo.resolver.resolve import resolve_values
from vlm_grpo.rewards.catalog import FUNCTION_FILE
from vlm_grpo.training.checkpoints.manifest import file_checksum
from vlm_grpo.training.session import RunResult, run_training

__all__ = ["Failure", "RunResult", "train"]

Rows = Iterable[Mapping[str, Any]]


def train(
    *,
    rows: Rows | None = None,
    val_rows: Rows | None = None,
    reward_funcs: Sequence[str | Callable[..., Any]] | str | Callable[..., Any] | None = None,
    args: Any = None,
    **settings: Any,
) -> RunResult:
    """Runs `vlm-grpo train`, with its flags as keyword arguments.

    Pass `rows` and `val_rows` instead of data files. Each row is a dict in any supported row format, with images
    as paths, bytes or PIL images.

    A reward may be a function. The function gets the same arguments as a function in a reward file, but it runs in
    this process and has no time limit.

    The arguments of TRL's GRPOTrainer also work: `args` (a GRPOConfig), `peft_config`, `model` (a name),
    `train_dataset` and `eval_dataset`. Keyword arguments override `args`.

    Raises Failure, whose `findings` say what went wrong.
    """
    rows, val_rows = (
        _either("rows", rows, settings, "train_dataset"),
        _either("val_rows", val_rows, settings, "eval_dataset"),
    )
    if (model := _either("model_name_or_path", settings.get("model_name_or_path"), settings, "model")) is not None:
        if not isinstance(model, str | os.PathLike):
            message = "The model must be a name or a folder, and not a loaded model."
            raise InputError("bad-value", message, "Save it with save_pretrained, and pass that folder.")
        settings["model_name_or_path"] = model
    rewards = (
        [reward_funcs] if isinstance(reward_funcs, str) or callable(reward_funcs) else list(reward_funcs or [])
    )
    names = [reward if isinstance(reward, str) else f"{FUNCTION_FILE}:{_name_of(reward)}" for reward in rewards]
    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()
    }
    values |= {"reward_funcs": names} if names else {}
    limit_spin_waiting()
    console = Console()
    with ExitStack() as stack:
        for argument, passed_rows, files_setting, images_setting in (
            ("rows", rows, "data_file_paths", "image_folders"),
            ("val_rows", val_rows, "val_file_paths", "val_image_folders"),
        ):
            if passed_rows is not None:
                if files_setting in values:
                    message = f"Both {argument} and {files_setting} are set."
                    raise InputError("settings-conflict", message, "Keep one of them.")
                run = _run_folder({files_setting: ["rows.jsonl"]} | values, args)
                path = stack.enter_context(_rows_file(passed_rows, run, files_setting.partition("_")[0]))
                values = {images_setting: [os.getcwd()], **values, files_setting: [str(path)]}
        resolved = resolve_values(values, trl_config=args)
        for finding in resolved.findings:
            console.report(finding)
        functions = {name: reward for name, reward in zip(names, rewards, strict=True) if callable(reward)}
        return run_training(replace(resolved, functions=functions), console)


def _either(name: str, value: Any, settings: dict[str, Any], trl_name: str) -> Any:
    """The argument `name`, or TRL's argument for the same thing, which is removed from `settings`."""
    if (other := settings.pop(trl_name, None)) is not None and value is not None:
        raise InputError("settings-conflict", f"Both {name} and {trl_name} are set.", "Keep one of them.")
    return other if value is None else value


def _run_folder(values: dict[str, Any], args: Any) -> Path:
    if not values.get("output_dir"):  # a config file may set it
        resolved = resolve_values(values, trl_config=args)
        resolved.require("output_dir")
        values = {"output_dir": resolved.settings.output_dir}
    return Path(values["output_dir"]).expanduser().resolve()


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


@contextmanager
def _rows_file(rows: Rows, run: Path, kind: str) -> Iterator[Path]:
    """Writes the rows to a file in the run folder, where `eval` and `report` can find them.

    The file's name includes a checksum of its content, so different rows never overwrite an earlier file.
    """
    folder = run / "rows"
    created = [path for path in (folder, *folder.parents) if not path.exists()]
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
            for empty in itertools.takewhile(
                lambda parent: parent.is_dir() and not any(parent.iterdir()), created
            ):
                empty.rmdir()


def _as_json(value: Any) -> Any:
    if isinstance(value, Image.Image):
        file = io.BytesIO()
        to_rgb(value).save(file, "png")
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return value.tolist() if hasattr(value, "tolist") else str(value)
