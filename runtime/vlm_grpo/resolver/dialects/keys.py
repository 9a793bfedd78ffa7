"""What the dialects share: the keys that a user gave, and the findings on keys that are not translated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from vlm_grpo.core.findings import Finding, InputError, Level, excerpt
from vlm_grpo.resolver.layers import Place


@dataclass(frozen=True)
class Unsupported:
    """A key for something that the trainer does not do. It is an error if that would change the mathematics."""

    reason: str
    accepted: tuple[Any, ...] = (None, False)  # the values that match what the trainer does
    fix: str = "Remove it."
    level: Level = "error"

    def findings(self, value: Any, place: Place) -> list[Finding]:
        if value in self.accepted:
            return []
        is_error = self.level == "error"
        code, result = (
            ("setting-unsupported", "is not supported") if is_error else ("setting-no-effect", "has no effect")
        )
        message = f"{place.spelling} {excerpt(value)} {result}: {self.reason}."
        return [place.finding(Finding(self.level, code, message, self.fix))]


@dataclass(frozen=True)
class OtherKeys:
    """The keys that translate to no setting. A `*` in a key matches any text."""

    without_effect: Mapping[str, Sequence[str]]  # by reason
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        return [*self.unsupported, *(key for keys in self.without_effect.values() for key in keys)]

    def __contains__(self, key: str) -> bool:
        return any(fnmatchcase(key, name) for name in self.names)

    def findings(self, entries: Sequence[tuple[str, Any, Place]]) -> list[Finding]:
        """Each entry is a key, its value and its place."""
        found = []
        for key, value, place in entries:
            found += self.unsupported[key].findings(value, place) if key in self.unsupported else []
        left = [(key, place) for key, _, place in entries if key not in self.unsupported]
        for reason, names in self.without_effect.items():
            if unused := {p.spelling: None for name in names for key, p in left if fnmatchcase(key, name)}:
                message = f"These keys have no effect, because {reason}: {', '.join(unused)}."
                found.append(Finding("note", "setting-no-effect", message, "None needed."))
        return list(dict.fromkeys(found))


@dataclass(frozen=True)
class KeyTable:
    """The dotted keys of one project."""

    project: str
    sections: tuple[str, ...]
    direct: Mapping[str, tuple[str, Any]]  # key: (our setting, the project's default)
    derived: Mapping[str, tuple[str, Any, Any]]  # key: (the settings that it affects, its type, its default)
    others: OtherKeys
    renamed: Mapping[str, str]  # key in an earlier release: its current name
    mappings: tuple[str, ...]  # the keys whose value is a mapping
    # The derived keys that may override a recipe or a flat file, because they depend on no other key.
    self_contained: frozenset[str]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {key: entry[-1] for table in (self.direct, self.derived) for key, entry in table.items()}

    @cached_property
    def names(self) -> list[str]:
        return [*self.defaults, *self.others.names]

    def __contains__(self, key: str) -> bool:
        return key in self.defaults or key in self.others

    def is_section(self, key: str) -> bool:
        return any(known.startswith(f"{key}.") for known in self.names)

    def current_name(self, key: str) -> str:
        for old, new in self.renamed.items():
            if key == old or key.startswith(f"{old}."):
                return new + key.removeprefix(old)
        return key

    def settings_of(self, key: str) -> list[str]:
        entry = self.direct.get(key) or self.derived.get(key)
        return entry[0].split() if entry else []


@dataclass
class Given:
    """The dotted keys that the user set."""

    table: KeyTable
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)

    def direct(self) -> dict[str, Any]:
        return {name: self.values.get(key, default) for key, (name, default) in self.table.direct.items()}

    def get(self, key: str, kind: Any = None) -> Any:
        """A direct key needs a `kind`, because the table has no type for it."""
        default, place = self.table.defaults[key], self.places.get(key, Place(key))
        value = self.values.get(key, default)
        return typed(value, kind or self.table.derived[key][1], place, f"Its default is {default!r}.")

    def error(self, key: str, code: str, problem: str, fix: str) -> InputError:
        return refusal(self.values[key], self.places[key], code, problem, fix)


def typed(value: Any, kind: Any, place: Place, fix: str) -> Any:
    try:
        return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValidationError as error:
        raise refusal(value, place, "bad-value", error.errors()[0]["msg"], fix) from error


def refusal(value: Any, place: Place, code: str, problem: str, fix: str) -> InputError:
    message = f"{place.spelling} cannot be {excerpt(value)}: {problem}."
    return InputError(code, message, fix, place.file, place.line)


def under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]
