"""Runs an XTuner config file without XTuner, and records the objects that the file builds."""

import copy
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from vlm_grpo.core.findings import InputError
from vlm_grpo.core.stand_ins import StandInPackage
from vlm_grpo.core.user_code import run_file


class _RecordedClass(type):
    def __getattr__(cls, name: str) -> Any:
        """A member of an enumeration, or a name in a module that was imported as `from package import module`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return name if name.isupper() else _stand_in(name)


class Recorded(metaclass=_RecordedClass):
    """Stands in for an object of XTuner. It holds what the file sets, and the line that sets it."""

    _fields: dict[str, Any]
    _lines: dict[str, int]
    _line: int

    def __init__(self, *_: Any, **fields: Any) -> None:
        line = sys._getframe(1).f_lineno
        vars(self).update(_fields=fields, _lines=dict.fromkeys(fields, line), _line=line)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._fields.setdefault(name, Unset())

    def __setattr__(self, name: str, value: Any) -> None:
        self._fields[name], self._lines[name] = value, sys._getframe(1).f_lineno

    def __repr__(self) -> str:
        return type(self).__name__

    def model_copy(self, update: Mapping[str, Any] | None = None, deep: bool = False) -> "Recorded":
        other = copy.deepcopy(self) if deep else copy.copy(self)
        vars(other).update(_fields={**other._fields, **(update or {})}, _lines=dict(other._lines))
        return other


class Unset(Recorded):
    """A field that the file reads but did not set. The file may set fields inside it, but cannot use its value."""

    def _unknown(self, *_: Any) -> NoReturn:
        raise LookupError("this line uses a default value of XTuner; set that value in the file")

    __bool__ = __str__ = __eq__ = __iter__ = _unknown
    __hash__ = object.__hash__


def fields_of(recorded: Recorded) -> dict[str, tuple[Any, int]]:
    """The value and the line of each field that the file set."""
    fields = {}
    for name, value in recorded._fields.items():
        line = recorded._lines.get(name, recorded._line)
        if isinstance(value, Unset) and fields_of(value):  # the file changed an object that XTuner would create
            changed = Recorded()
            vars(changed).update(vars(value))
            fields[name] = (changed, line)
        elif name in recorded._lines or not isinstance(value, Unset):
            fields[name] = (value, line)
    return fields


@cache
def _stand_in(name: str) -> Any:
    if name == "get_eos_token":  # the files pass its result only to a judger, and our rewards do not need it
        return lambda _: []
    return type(name, (Recorded,), {})


def run_config(path: Path) -> Recorded:
    """The file's `trainer`."""
    with StandInPackage("xtuner", _stand_in).replacing_the_package(), redirect_stdout(sys.stderr):
        trainer = run_file(path, "config file", "bad-config").get("trainer")
    if not isinstance(trainer, Recorded):
        fix = (
            "A Python config must be XTuner's, with `trainer = RLColocateTrainerConfig(...)`. Otherwise use YAML."
        )
        raise InputError("bad-config", "The file sets no XTuner config named `trainer`.", fix, str(path))
    return trainer
