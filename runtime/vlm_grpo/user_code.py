"""Importing a user's Python file, and placing whatever it raises."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

from vlm_grpo.findings import InputError, describe


def import_file(path: Path, what: str, code: str) -> ModuleType:
    if not path.is_file():
        fix = f"Correct the path. Relative paths start at {Path.cwd()}."
        raise InputError("file-missing", f"There is no such {what}.", fix, str(path))
    with user_code(path, f"Loading the {what}", code):
        return _import(path.resolve())


@contextmanager
def user_code(path: Path, subject: str, code: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).resolve() == path.resolve()
        ]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None)
        fix = (
            f"Install {error.name}, which it imports."
            if isinstance(error, ModuleNotFoundError)
            else "Mend the code."
        )
        raise InputError(code, f"{subject} raised {describe(error)}", fix, str(path), line) from error


@cache
def _import(path: Path) -> ModuleType:
    name = f"vlm_grpo_user_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the modules beside it
    spec.loader.exec_module(module)
    return module
