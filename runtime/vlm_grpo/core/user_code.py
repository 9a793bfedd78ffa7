"""Importing a user's Python file, and reporting the file and line of any exception that it raises."""

import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from vlm_grpo.core.findings import InputError, describe


def import_file(path: Path, what: str, code: str) -> ModuleType:
    _require_file(path, what)
    with user_code(path, f"Loading the {what}", code):
        return _import(path.resolve())


def run_file(path: Path, what: str, code: str) -> dict[str, Any]:
    """Returns the file's variables. Unlike `import_file`, every call runs the file again."""
    _require_file(path, what)
    _allow_imports_from(path.resolve().parent)
    with user_code(path, f"Running the {what}", code):
        return runpy.run_path(str(path))


def _require_file(path: Path, what: str) -> None:
    if not path.is_file():
        fix = f"Correct the path. Relative paths start at {Path.cwd()}."
        raise InputError("file-missing", f"There is no such {what}.", fix, str(path))


@contextmanager
def user_code(path: Path, subject: str, code: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).resolve() == path.resolve()
        ]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None)
        raise InputError(code, f"{subject} raised {describe(error)}", _fix_for(error), str(path), line) from error


def _fix_for(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"Install {error.name}, which this file imports."
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, KeyError) and innermost.f_locals.get("self") is os.environ:
        return f"Set the environment variable {error.args[0]}, which this file reads."
    return "Fix the code."


@cache
def _import(path: Path) -> ModuleType:
    name = f"vlm_grpo_user_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path, loader=_UncachedLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _allow_imports_from(path.parent)
    spec.loader.exec_module(module)
    return module


@cache
def _allow_imports_from(folder: Path) -> None:
    sys.path.append(str(folder))
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _NeighbourFinder(folder))


class _UncachedLoader(SourceFileLoader):
    """Loads a module without Python's bytecode cache.

    The cache compares only the file size and the modification time in whole seconds. It therefore misses a quick
    edit that keeps the file's length.
    """

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _NeighbourFinder:
    """Uses _UncachedLoader for the modules and packages next to a user's file. Libraries keep their cache."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = self._folder / name.partition(".")[0]
        module = package.with_name(f"{package.name}.py")
        spec = PathFinder.find_spec(name, path, target) if package.is_dir() or module.is_file() else None
        if not spec or type(spec.loader) is not SourceFileLoader:
            return None
        source = Path(spec.loader.path)
        if source.resolve() != module.resolve() and not source.resolve().is_relative_to(package.resolve()):
            return None
        spec.loader = _UncachedLoader(name, str(source))
        return spec
