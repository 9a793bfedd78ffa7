"""Settings from several places, of which the later win. Each value remembers where it was written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_grpo.config.algorithm_settings import PRESETS
from vlm_grpo.findings import Finding, InputError, excerpt

_ALIASES = {
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "dtype": "torch_dtype",
    "enable_return_routed_experts": "routing_replay",
}
# Two ways to say one thing. The one that a later layer uses replaces the other.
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
    recipe: str | None = None  # the one that the user asked for, if it wrote the value

    def finding(self, finding: Finding) -> Finding:
        return replace(finding, file=self.file, line=self.line)


@dataclass
class Layers:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    defaults: set[str] = field(default_factory=set)  # values that are a dialect's own, not a user's
    variables: dict[str, str] = field(default_factory=dict)  # environment variables

    def add(
        self, values: Mapping[str, Any], places: Mapping[str, Place] | None = None, is_default: bool = False
    ) -> None:
        """An algorithm's values go just beneath the layer that names it, and so above the earlier layers."""
        earlier, later = self.values.get("algorithm"), values.get("algorithm")
        if later and earlier not in (None, "grpo", later):
            message = (
                f"The algorithm {later} would be laid over the values of {earlier}, and give a mix of the two."
            )
            raise InputError("settings-conflict", message, "Start from a recipe or file that names no algorithm.")
        self._drop_replaced(values)
        preset = PRESETS.get(str(values.get("algorithm")), {})
        for name, value in {**preset, **values}.items():
            # In VLM-R1's files `env` maps variables to values. As a word, it names a multi-turn environment.
            if name == "env" and isinstance(value, dict):
                self.variables |= _variables(value, (places or {}).get(name) or Place(name))
                continue
            self.values[_ALIASES.get(name, name)] = value
            (self.defaults.add if is_default else self.defaults.discard)(name)
            self.places[_ALIASES.get(name, name)] = (places or {}).get(name) or Place(name)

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
            # What follows an = may be a key, and so may the value.
            message = f"The environment variable {excerpt(name.partition('=')[0])} of `env` cannot be set."
            fix = "Write `NAME: value`, with no = in the name and no NUL character in the value."
            raise InputError("bad-config", message, fix, place.file, place.line)
    return variables


def _is_set(value: Any) -> bool:
    """A flag's value is still text."""
    return bool(value) and not re.fullmatch(r"0*\.?0*", str(value))
