"""Checks on a model's name or path that do not load the model. This module must not import torch."""

from pathlib import Path

from vlm_grpo.core.findings import InputError


def is_adapter_folder(name: str) -> bool:
    folder = Path(name).expanduser()
    return (folder / "adapter_config.json").exists() and not (folder / "config.json").exists()


def require_model_folder(name: str, fix: str = "Correct the path.") -> None:
    """Raises if the name is not a folder and cannot be a Hub name either."""
    path = Path(name).expanduser()
    could_be_on_hub = len(path.parts) <= 2 and not name.startswith((".", "/", "~"))
    if not path.is_dir() and not could_be_on_hub:
        fix = f"{fix} Relative paths start at {Path.cwd()}."
        raise InputError("model-unreadable", "There is no such model folder.", fix, name)
