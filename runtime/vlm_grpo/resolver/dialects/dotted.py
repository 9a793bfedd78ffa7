"""How EasyR1 and SkyRL write settings: a nested YAML file and dotted overrides, merged as OmegaConf does."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlm_grpo.config.yaml_file import ConfigFile, parse_yaml_value
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt, raise_errors
from vlm_grpo.resolver.dialects.easyr1 import translate_easyr1
from vlm_grpo.resolver.dialects.easyr1_keys import EASYR1
from vlm_grpo.resolver.dialects.keys import Given, KeyTable
from vlm_grpo.resolver.dialects.skyrl import translate_skyrl
from vlm_grpo.resolver.dialects.skyrl_keys import SKYRL
from vlm_grpo.resolver.layers import Layers, Place

_SECTIONS = sorted({*EASYR1.sections, *SKYRL.sections})
_OVERRIDE = re.compile(rf"(?:config|(?:{'|'.join(_SECTIONS)})\.[\w.]+)=")
_INTERPOLATION = re.compile(r"\$\{([^${}]+)\}")
# Other values are computed from the keys of these settings, so a flag must replace the key before that happens.
_COMPUTED_FROM = ("max_prompt_length", "max_completion_length")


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


def add_dotted(
    layers: Layers, config: ConfigFile | None, overrides: Sequence[str], flags: Mapping[str, Any], has_base: bool
) -> dict[str, Any]:
    """Add the translated settings to `layers`, and return the settings that the dotted overrides set.

    With a recipe or another file (`has_base`), only the overrides are added, without the project's defaults.
    """
    table = _table_for([*(config.lines if config else ()), *(one.partition("=")[0] for one in overrides)])
    given, project = _read(table, config, overrides), table.project
    if has_base:
        _require_self_contained(given)
    elif flags and not config:
        key = overrides[0].partition("=")[0]
        message = f"{key} is {project}'s key, so {project}'s defaults apply to the whole run."
        layers.findings.append(
            Finding("warning", "dialects-mixed", message, "If you do not want these defaults, use only flags.")
        )
    for key, (name, _) in table.direct.items():
        if name in _COMPUTED_FROM and flags.get(name):
            given.values[key], given.places[key] = flags[name], Place(name)
    values = (
        translate_skyrl(given, layers.findings, flags.keys() | layers.values.keys())
        if table is SKYRL
        else translate_easyr1(given, layers.findings)
    )
    if "overwrite_output_dir" in flags and values["resume_from_checkpoint"] is True:
        values["resume_from_checkpoint"] = None
    places = {name: given.places.get(key, Place(key)) for key in table.defaults for name in table.settings_of(key)}
    places |= {name: place for key, place in given.places.items() for name in table.settings_of(key)}
    named = {name for key, place in given.places.items() if place.file is None for name in table.settings_of(key)}
    overridden = {name: values.get(name) for name in named}
    for name, value in overridden.items():
        if has_base and isinstance(value, dict) and isinstance(layers.values.get(name), dict):
            overridden[name] = layers.values[name] | value
    layers.add(overridden if has_base else values, places)
    if not has_base:
        layers.defaults = values.keys() - {name for key in given.values for name in table.settings_of(key)}
        layers.project = project
    others = [(key, value, given.places[key]) for key, value in given.values.items() if key in table.others]
    layers.findings += table.others.findings(others)
    return overridden


def _table_for(keys: Sequence[str]) -> KeyTable:
    """The project that has more of these keys and their sections. The few keys that both have mean the same."""

    def known(table: KeyTable) -> int:
        return sum((key in table) + (key.partition(".")[0] in table.sections) for key in keys)

    return max((EASYR1, SKYRL), key=known)


def _require_self_contained(given: Given) -> None:
    table = given.table
    for key in sorted(given.values.keys() & table.derived.keys() - table.self_contained):
        message = f"{key} depends on {table.project}'s other keys, which a recipe or a flat file does not have."
        raise InputError("settings-conflict", message, f"Use --{' or --'.join(table.settings_of(key))}.")


def _read(table: KeyTable, config: ConfigFile | None, overrides: Sequence[str]) -> Given:
    entries = [
        (key, value, Place(key, config.path, config.lines.get(key)))
        for section, tree in (config.values.items() if config else ())
        for key, value in _leaves(table, section, tree)
        if config
    ]
    for override in overrides:
        name, _, text = override.partition("=")
        entries += [(key, value, Place(key)) for key, value in _leaves(table, name, parse_yaml_value(text, name))]
    given, unknown = Given(table), []
    for written, value, place in entries:
        key = table.current_name(written)
        if mapping := next((name for name in table.mappings if key.startswith(f"{name}.")), None):
            for part in reversed(key.removeprefix(f"{mapping}.").split(".")):
                value = {part: value}
            key = mapping
        if table.is_section(key):
            message = f"{key} is a section of keys, and cannot be {excerpt(value)}."
            fix = "Under the section's name, write `name: value` lines, with a plain space after each colon."
            unknown.append(place.finding(Finding("error", "setting-unknown", message, fix)))
        elif key not in table:
            fix = (
                f"{did_you_mean(key, [*table.names, *table.renamed])}Pass vlm-grpo's own settings as --flags, "
                f"next to {table.project}'s keys."
            )
            unknown.append(place.finding(Finding("error", "setting-unknown", f"Unknown key {excerpt(key)}.", fix)))
        earlier = given.places.get(key)
        if place.file and earlier and table.renamed.keys() & {written, earlier.spelling}:
            message = f"{written} and {earlier.spelling} are two names for the same key."
            raise InputError("settings-conflict", message, "Keep one of them.", place.file, place.line)
        given.values[key], given.places[key] = _merged(given.values.get(key), value), place
    raise_errors(unknown)
    given.values = {key: _interpolated(value, given, given.places[key]) for key, value in given.values.items()}
    return given


def _leaves(table: KeyTable, key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if table.is_section(key) and (value is None or isinstance(value, dict)):
        for name, inner in (value or {}).items():
            yield from _leaves(table, f"{key}.{name}", inner)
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
        if (key := given.table.current_name(reference)) in (
            known := given.table.defaults | given.values
        ) and depth < 4:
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
