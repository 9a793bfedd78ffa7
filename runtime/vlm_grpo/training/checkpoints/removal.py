"""Deleting the files that a run wrote, while keeping any files that the user added. No torch."""

import itertools
import json
import re
from pathlib import Path

from vlm_grpo.training.checkpoints.manifest import MANIFEST

# What a run writes into folders that have no manifest: models, adapters, rollouts and logs.
_MODEL = (
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(adapter_|generation_|tokenizer_|processor_|(video_)?preprocessor_)?config\.json"
    r"|tokenizer\.(json|model)|chat_template\.jinja"
)
_OUR_FILES = {
    r"rollouts|validation": r"step-\d+\.(jsonl|rank-\d+\.safetensors)|\.+step-\d+\..*",
    r"adapter": rf"{_MODEL}|README\.md",
    r".*hf-step-\d+": _MODEL,
    r"\d+": rf"{_MODEL}|(metrics|validation)\.jsonl",  # inside superseded/
}


def remove_our_files(folder: Path) -> bool:
    """Returns whether the folder was removed. A folder that holds other files is kept."""
    if folder.is_symlink():
        return False
    manifest = folder / MANIFEST
    names = next((files for kind, files in _OUR_FILES.items() if re.fullmatch(kind, folder.name)), "")
    ours = [path for path in folder.iterdir() if re.fullmatch(names, path.name)]
    if manifest.is_file():
        listed = _listed(manifest)
        ours = [*(path for path in folder.rglob("*") if str(path.relative_to(folder)) in listed), manifest]
    for path in filter(Path.is_file, ours):
        path.unlink()
    for inner in [path for path in folder.iterdir() if path.is_dir() and not path.is_symlink()]:
        if re.fullmatch(
            r"(checkpoint-|hf-step-)?\d+|adapter|rollouts|validation|training|optimizer|reference", inner.name
        ):
            remove_our_files(inner)
    if any(folder.iterdir()):
        return False
    folder.rmdir()
    return True


def move_to_kept(folder: Path, run: Path, name: str) -> Path:
    """Move the folder, with its remaining files, into kept/ so that its name can be used again."""
    (run / "kept").mkdir(exist_ok=True)
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return folder.rename(next(path for one in names if not (path := run / "kept" / one).exists()))


def _listed(manifest: Path) -> set[str]:
    try:
        return set(json.loads(manifest.read_bytes())["files"])
    except (ValueError, TypeError, KeyError):  # with a damaged manifest, no file is known to be ours
        return set()
