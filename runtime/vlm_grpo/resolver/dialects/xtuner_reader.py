"""Reads the objects of an XTuner config, and reports every field that was not translated."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_grpo.core.findings import Finding, InputError, did_you_mean
from vlm_grpo.resolver.dialects.keys import refusal, typed
from vlm_grpo.resolver.dialects.xtuner_file import Recorded, Unset, fields_of
from vlm_grpo.resolver.dialects.xtuner_keys import OTHER_FIELDS
from vlm_grpo.resolver.layers import Place

_REQUIRED: Any = object()


@dataclass
class Translated:
    path: str
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)  # of the settings that the file itself sets
    objects: list["ConfigObject"] = field(default_factory=list)

    def findings_on_unread_fields(self) -> list[Finding]:
        known, unknown = [], []
        for one in self.objects:
            for name in [name for name in one.fields if name not in one.read]:
                if name in OTHER_FIELDS:
                    known.append((name, one.get(name), one.place(name)))
                    continue
                fix = f"{did_you_mean(name, one.read)}Remove it, and pass vlm-grpo's own settings as --flags."
                message = f"{one.place(name).spelling} is not a field that vlm-grpo can translate."
                unknown.append(one.place(name).finding(Finding("error", "setting-unknown", message, fix)))
        return list(dict.fromkeys(unknown)) + OTHER_FIELDS.findings(known)


class ConfigObject:
    """One object or dict of the config. `value` is None for an object that the file leaves at its default."""

    def __init__(self, value: Any, place: Place, result: Translated) -> None:
        self._place, self._result = place, result
        self.kind = type(value).__name__ if type(value) not in (dict, Recorded, type(None)) else ""
        self.fields: dict[str, tuple[Any, int | None]] = {}
        self.read: set[str] = set()
        if isinstance(value, Recorded):
            self.fields |= fields_of(value)
        elif isinstance(value, dict):
            self.fields |= {str(name): (inner, place.line) for name, inner in value.items()}
        elif value is not None:
            raise self.refusal("it is not a config of XTuner", "Pass one of XTuner's config classes.")
        result.objects.append(self)

    def place(self, name: str) -> Place:
        line = self.fields[name][1] if name in self.fields else self._place.line
        return Place(f"{self.kind or self._place.spelling}.{name}", self._result.path, line)

    def get(self, name: str, default: Any = _REQUIRED, kind: Any = None) -> Any:
        self.read.add(name)
        place = self.place(name)
        if name not in self.fields:
            if default is _REQUIRED:
                raise InputError(
                    "setting-missing", f"{place.spelling} is not set.", "Set it.", place.file, place.line
                )
            return default
        value = self.fields[name][0]
        if isinstance(value, Unset):
            message = f"{place.spelling} is copied from a field that the file does not set."
            raise InputError("bad-value", message, "Write the value in the file.", place.file, place.line)
        value = str(value) if isinstance(value, Path) else value
        return value if kind is None else typed(value, kind, place, "Correct the value.")

    def child(self, name: str, *kinds: str, fix: str = "", default: Any = None) -> "ConfigObject":
        return self.wrap(self.get(name, default), name).require(*kinds, fix=fix)

    def wrap(self, value: Any, name: str) -> "ConfigObject":
        return ConfigObject(value, self.place(name), self._result)

    def require(self, *kinds: str, fix: str = "") -> "ConfigObject":
        if kinds and self.kind and self.kind not in kinds:
            raise self.refusal("this class is not translated", fix or f"Use {' or '.join(kinds)}.")
        return self

    def refusal(self, problem: str, fix: str) -> InputError:
        return refusal(self.kind, self._place, "setting-unsupported", problem, fix)

    def field_refusal(self, name: str, problem: str, fix: str) -> InputError:
        value = self.get(name, None)
        return refusal(getattr(value, "__name__", value), self.place(name), "setting-unsupported", problem, fix)

    def set(self, setting: str, value: Any, name: str) -> None:
        """Sets one of our settings, because of the field `name`."""
        self._result.values[setting] = value
        if name in self.fields:
            self._result.places[setting] = self.place(name)

    def copy(self, name: str, setting: str = "", default: Any = None) -> None:
        self.set(setting or name, self.get(name, default), name)
