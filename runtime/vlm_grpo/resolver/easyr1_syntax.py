"""EasyR1's way of writing settings: a nested YAML file and dotted overrides, merged as OmegaConf does."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.config.yaml_file import ConfigFile, parse_yaml_value
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt, raise_errors
from vlm_grpo.resolver.easyr1_keys import ALL_KEYS, DERIVED, DIRECT, MAPPINGS, RENAMED
from vlm_grpo.resolver.layers import Place

_SECTIONS = ("data", "algorithm", "worker", "trainer")
_OVERRIDE = re.compile(rf"(?:config|(?:{'|'.join(_SECTIONS)})\.[\w.]+)=")
_INTERPOLATION = re.compile(r"\$\{([^${}]+)\}")
DEFAULTS = {key: entry[-1] for table in (DIRECT, DERIVED) for key, entry in table.items()}


@dataclass
class Given:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate the dotted overrides from the flags. The two may be mixed in any order."""
    overrides: list[str] = []
    flags: list[str] = []
    for argument in arguments:
        is_override = _OVERRIDE.match(argument) or (not flags and re.match(r"[\w.]+=", argument))
        (overrides if is_override else flags).append(argument)
    return overrides, flags


def is_nested(config: ConfigFile) -> bool:
    return any(isinstance(config.values.get(section), dict) for section in _SECTIONS)


def read_given(config: ConfigFile | None, overrides: Sequence[str]) -> Given:
    entries = [
        (key, value, Place(key, config.path, config.lines.get(key)))
        for section, tree in (config.values.items() if config else ())
        for key, value in _leaves(section, tree)
        if config
    ]
    for override in overrides:
        name, _, text = override.partition("=")
        entries += [(key, value, Place(key)) for key, value in _leaves(name, parse_yaml_value(text, name))]
    given, unknown = Given(), []
    for written, value, place in entries:
        key = _current_name(written)
        if mapping := next((name for name in MAPPINGS if key.startswith(f"{name}.")), None):
            for part in reversed(key.removeprefix(f"{mapping}.").split(".")):
                value = {part: value}
            key = mapping
        if _is_section(key):
            message = f"{key} is a section of keys, and cannot be {excerpt(value)}."
            fix = "Under the section's name, write `name: value` lines, with a plain space after each colon."
            unknown.append(place.finding(Finding("error", "setting-unknown", message, fix)))
        elif key not in ALL_KEYS:
            fix = (
                f"{did_you_mean(key, [*ALL_KEYS, *RENAMED])}Pass vlm-grpo's own settings as --flags, next to "
                "EasyR1's keys."
            )
            unknown.append(place.finding(Finding("error", "setting-unknown", f"Unknown key {excerpt(key)}.", fix)))
        if place.file and (earlier := given.places.get(key)) and RENAMED.keys() & {written, earlier.spelling}:
            message = f"{written} and {earlier.spelling} are two names for the same key."
            raise InputError("settings-conflict", message, "Keep one of them.", place.file, place.line)
        given.values[key], given.places[key] = _merged(given.values.get(key), value), place
    raise_errors(unknown)
    given.values = {key: _interpolated(value, given, given.places[key]) for key, value in given.values.items()}
    return given


def _current_name(key: str) -> str:
    for old, new in RENAMED.items():
        if key == old or key.startswith(f"{old}."):
            return new + key.removeprefix(old)
    return key


def _is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in ALL_KEYS)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _is_section(key) and (value is None or isinstance(value, dict)):
        for name, inner in (value or {}).items():
            yield from _leaves(f"{key}.{name}", inner)
    else:
        yield key, value


def _merged(old: Any, new: Any) -> Any:
    """Mappings merge; anything else replaces."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _interpolated(value: Any, given: Given, place: Place, depth: int = 0) -> Any:
    def lookup(reference: str) -> Any:
        variable, has_default, default = reference.removeprefix("oc.env:").partition(",")
        if reference.startswith("oc.env:") and (variable in os.environ or has_default):
            return os.environ.get(variable, default.strip())
        if (key := _current_name(reference)) in (known := DEFAULTS | given.values) and depth < 4:
            return _interpolated(known[key], given, place, depth + 1)
        message = f"{place.spelling} refers to {excerpt(reference)}, which has no value."
        raise InputError("bad-value", message, "Write ${a.key} or ${oc.env:NAME,default}.", place.file, place.line)

    if isinstance(value, dict):
        return {key: _interpolated(inner, given, place, depth) for key, inner in value.items()}
    if not isinstance(value, str):
        return value
    if whole := _INTERPOLATION.fullmatch(value):
        return lookup(whole[1])
    return _INTERPOLATION.sub(lambda match: str(lookup(match[1])), value)
