"""Helpers for the command modules. Each module defines `help_text()` and `run(arguments, console) -> Outcome`."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic import TypeAdapter

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError
from vlm_grpo.resolver.resolve import Resolved, resolve


def boolean(word: str) -> bool:
    return TypeAdapter(bool).validate_python(word)


def _is_boolean(word: str) -> bool:
    try:
        boolean(word)
    except ValueError:
        return False
    return True


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"vlm-grpo {command}", description=description, allow_abbrev=False)
        self._switches: set[str] = set()

    def flag(self, name: str, **options: Any) -> None:
        """Add an option, spelled both with underscores and with hyphens."""
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **options)

    def switch(self, name: str, help: str) -> None:
        """Add a boolean option whose value may be omitted, as with the boolean settings."""
        self._switches |= {f"--{name}", f"--{name.replace('_', '-')}"}
        self.flag(name, nargs="?", const=True, default=False, type=boolean, metavar="BOOL", help=help)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A switch consumes the next word only if that word is a boolean, so never a folder or `config=FILE`."""
        words = [
            f"{word}=true" if word in self._switches and not _is_boolean(following) else word
            for word, following in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError("bad-argument", f"{message}.", f"See `{self.prog} --help`.")


def resolve_and_report(arguments: Sequence[str], console: Console) -> Resolved:
    resolved = resolve(arguments)
    for finding in resolved.findings:
        console.report(finding)
    return resolved
