"""What can be told about a model from its name alone. No torch."""

from pathlib import Path

from vlm_grpo.findings import InputError


def is_adapter_folder(name: str) -> bool:
    folder = Path(name).expanduser()
    return (folder / "adapter_config.json").exists() and not (folder / "config.json").exists()


def require_model_folder(name: str, fix: str = "Correct the path.") -> None:
    """Refuse a name that can only be a path, and is not a folder."""
    path = Path(name).expanduser()
    could_be_on_hub = len(path.parts) <= 2 and not name.startswith((".", "/", "~"))
    if not path.is_dir() and not could_be_on_hub:
        fix = f"{fix} Relative paths start at {Path.cwd()}."
        raise InputError("model-unreadable", "There is no such model folder.", fix, name)
