"""The files of an installed skill: pages, scripts, and the runtime's source, which pip can install from there."""

import re
from collections.abc import Iterator
from pathlib import Path

from vlm_grpo.core.findings import MissingDependency

NAME = "vlm-grpo"
_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel includes these inside the package. pyproject.toml has the same list.
_PARTS = ("SKILL.md", "LICENSE", "pyproject.toml", "references", "scripts", "sub-skills")
_NEEDS_A_CHECKOUT = "scripts/test.sh"
_MANUAL_ONLY = b"disable-model-invocation: true\n"


def _source_folder() -> Path:
    """The wheel's copy, or else the checkout or installed skill that this package runs from."""
    for folder in (_PACKAGE / "tools/skill/files", _PACKAGE.parents[1]):
        if all((folder / part).exists() for part in _PARTS):
            return folder
    message = f"The package in {_PACKAGE} has no copy of the skill's pages."
    raise MissingDependency("dependency-broken", message, "Install vlm-grpo again, from its repository or wheel.")


def overlaps_source(folder: Path) -> bool:
    source, target = _source_folder(), folder.resolve()
    return target == source or any(map(target.is_relative_to, [_PACKAGE, *(source / part for part in _PARTS)]))


def bundle_files(manual_only: bool = False) -> dict[str, bytes]:
    """Each file's path in the installed folder, and its contents."""
    source = _source_folder()
    paths = {path.relative_to(source).as_posix(): path for part in _PARTS for path in _files_in(source / part)}
    paths.pop(_NEEDS_A_CHECKOUT, None)
    for path in _files_in(_PACKAGE):
        if not path.is_relative_to(_PACKAGE / "tools/skill/files"):
            paths[f"runtime/vlm_grpo/{path.relative_to(_PACKAGE).as_posix()}"] = path
    files = {name: path.read_bytes() for name, path in sorted(paths.items())}
    # The README describes the repository, so it is not part of the installed skill.
    files["pyproject.toml"] = re.sub(rb"(?m)^readme = .*\n", b"", files["pyproject.toml"])
    pages = [name for name in files if Path(name).name == "SKILL.md"]
    return files | {name: _with_invocation(files[name], manual_only) for name in pages}


def _files_in(part: Path) -> Iterator[Path]:
    for path in [part, *part.rglob("*")]:
        if path.is_file() and not any(
            name.startswith((".", "__pycache__")) for name in path.relative_to(part).parts
        ):
            yield path


def _with_invocation(page: bytes, manual_only: bool) -> bytes:
    front, end, body = page.replace(b"\r\n", b"\n").partition(b"\n---\n")
    front = (front + b"\n").replace(_MANUAL_ONLY, b"")  # the source may be an installed skill
    return front + _MANUAL_ONLY * manual_only + end[1:] + body
