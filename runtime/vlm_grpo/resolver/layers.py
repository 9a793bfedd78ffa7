"""Merges layers of settings. A later layer overrides an earlier one. The source of each value is recorded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_grpo.config.algorithm_settings import PRESETS
from vlm_grpo.core.findings import Finding, InputError, excerpt

_ALIASES = {
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "dtype": "torch_dtype",
    "enable_return_routed_experts": "routing_replay",
}
# Pairs of alternative settings. If a later layer sets one of a pair, the other is dropped.
_ALTERNATIVES = (
    ("val_file_paths", "val_split_ratio"),
    ("question_template", "format_prompt"),
    ("prompts_per_update", "optimizer_steps"),
)


@dataclass(frozen=True)
class Place:
    spelling: str  # the name as the user wrote it
    file: str | None = None
    line: int | None = None
    recipe: str | None = None  # if the value comes from a recipe, the recipe that the user asked for

    def finding(self, finding: Finding) -> Finding:
        return replace(finding, file=self.file, line=self.line)


@dataclass
class Layers:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    defaults: set[str] = field(default_factory=set)  # settings that a dialect's defaults set, not the user
    variables: dict[str, str] = field(default_factory=dict)  # environment variables
    project: str = ""  # the project whose defaults apply
    _layer_of: dict[str, int] = field(default_factory=dict)  # by setting; a later layer has a higher number

    def add(
        self, values: Mapping[str, Any], places: Mapping[str, Place] | None = None, is_default: bool = False
    ) -> None:
        """If this layer names an algorithm, its preset overrides earlier layers, but not this layer's values."""
        earlier, later = self.values.get("algorithm"), values.get("algorithm")
        if later and earlier not in (None, "grpo", later):
            message = (
                f"The algorithm {later} would override only some values of {earlier}, which would mix the two "
                "algorithms."
            )
            raise InputError("settings-conflict", message, "Start from a recipe or file that names no algorithm.")
        self._drop_replaced(values)
        preset = PRESETS.get(str(values.get("algorithm")), {})
        layer = max(self._layer_of.values(), default=0) + 2  # a preset lies between two layers
        for name, value in {**preset, **values}.items():
            # A mapping in `env` sets environment variables, as in VLM-R1. A string names a multi-turn environment.
            if name == "env" and isinstance(value, dict):
                self.variables |= _variables(value, (places or {}).get(name) or Place(name))
                continue
            self.values[_ALIASES.get(name, name)] = value
            (self.defaults.add if is_default else self.defaults.discard)(name)
            self.places[_ALIASES.get(name, name)] = (places or {}).get(name) or Place(name)
            self._layer_of[_ALIASES.get(name, name)] = layer if name in values else layer - 1

    def derive(self, name: str, value: Any, source: str) -> None:
        """Sets one of our settings because of `source`, another project's setting. The later layer still wins."""
        ours, theirs, place = self._layer_of.get(name, 0), self._layer_of[source], self.place(source)
        current = self.values.get(name)
        if current is not None and ours >= theirs:
            if str(current).lower() == str(value).lower():
                return
            message = f"{place.spelling} means {name} {excerpt(value)}, but {name} is {excerpt(current)}."
            if ours == theirs:
                raise InputError("settings-conflict", message, "Keep one of them.", place.file, place.line)
            if source not in self.defaults:
                self.findings.append(place.finding(Finding("note", "setting-no-effect", message, "None needed.")))
            return
        self.values[name], self.places[name], self._layer_of[name] = value, place, theirs
        (self.defaults.add if source in self.defaults else self.defaults.discard)(name)

    def place(self, name: str) -> Place:
        return self.places.get(name) or Place(name)

    def drop(self, name: str) -> None:
        del self.values[name]
        if name == "val_file_paths" and "val_image_folders" in self.values:
            self.drop("val_image_folders")

    def _drop_replaced(self, values: Mapping[str, Any]) -> None:
        pairs = [*_ALTERNATIVES, *((second, first) for first, second in _ALTERNATIVES)]
        if self.place("question_template").recipe:
            pairs.append(("task_type", "question_template"))
        for name, other in pairs:
            if _is_set(values.get(name)) and _is_set(self.values.get(other)) and other not in values:
                message = f"{name} replaces {self.place(other).spelling} {excerpt(self.values[other])}."
                self.findings.append(Finding("note", "settings-inferred", message, "None needed."))
                self.drop(other)


def _variables(mapping: Mapping[Any, Any], place: Place) -> dict[str, str]:
    variables = {str(k): str(v).lower() if isinstance(v, bool) else str(v) for k, v in mapping.items()}
    for name, value in variables.items():
        if not name or "=" in name or not name.isprintable() or re.search("[\0\ud800-\udfff]", value):
            # Neither the value nor any text after an = is printed, because either may be an API key.
            message = f"The environment variable {excerpt(name.partition('=')[0])} of `env` cannot be set."
            fix = "Write `NAME: value`, with no = in the name and no NUL character in the value."
            raise InputError("bad-config", message, fix, place.file, place.line)
    return variables


def _is_set(value: Any) -> bool:
    """A flag's value has not been parsed yet, so text such as "0.0" also counts as not set."""
    return bool(value) and not re.fullmatch(r"0*\.?0*", str(value))
