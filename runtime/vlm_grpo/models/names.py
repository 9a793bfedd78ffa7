"""What can be told about a model from its name alone. No torch."""

from pathlib import Path

from vlm_grpo.findings import InputError


def require_model_folder(name: str) -> None:
    """Refuse a name that can only be a path, and is not a folder."""
    path = Path(name).expanduser()
    could_be_on_hub = len(path.parts) <= 2 and not name.startswith((".", "/", "~"))
    if not path.is_dir() and not could_be_on_hub:
        fix = f"Correct the path. Relative paths start at {Path.cwd()}."
        raise InputError("model-unreadable", "There is no such model folder.", fix, name)
