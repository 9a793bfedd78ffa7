"""Lets a user's file import a package that is not installed, by supplying every name that the file asks for."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class StandInPackage(MetaPathFinder, Loader):
    """Every module of the package exists, and `value_of(name)` is the value of a name in any of them."""

    def __init__(self, package: str, value_of: Callable[[str], Any]) -> None:
        self._package, self._value_of = package, value_of

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if self._owns(name) else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._attribute

    @contextmanager
    def replacing_the_package(self) -> Iterator[None]:
        """Inside this block, the stand-in is imported even if the real package is installed."""
        real = {name: sys.modules.pop(name) for name in list(sys.modules) if self._owns(name)}
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name in [name for name in sys.modules if self._owns(name)]:
                del sys.modules[name]
            sys.modules.update(real)

    def _owns(self, module: str) -> bool:
        return module.partition(".")[0] == self._package

    def _attribute(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._value_of(name)
