"""Settings from several places, of which the later win. Each value remembers where it was written."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_grpo.config.algorithm_settings import PRESETS
from vlm_grpo.findings import Finding, InputError

_ALIASES = {
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "dtype": "torch_dtype",
    "enable_return_routed_experts": "routing_replay",
}


@dataclass(frozen=True)
class Place:
    spelling: str  # the name as the user wrote it
    file: str | None = None
    line: int | None = None

    def finding(self, finding: Finding) -> Finding:
        return replace(finding, file=self.file, line=self.line)


@dataclass
class Layers:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    defaults: set[str] = field(default_factory=set)  # values that are a dialect's own, not a user's
    variables: dict[Any, Any] = field(default_factory=dict)  # environment variables

    def add(self, values: Mapping[str, Any], places: Mapping[str, Place] | None = None) -> None:
        """An algorithm's values go just beneath the layer that names it, and so above the earlier layers."""
        earlier, later = self.values.get("algorithm"), values.get("algorithm")
        if later and earlier not in (None, "grpo", later):
            message = (
                f"The algorithm {later} would be laid over the values of {earlier}, and give a mix of the two."
            )
            raise InputError("settings-conflict", message, "Start from a recipe or file that names no algorithm.")
        preset = PRESETS.get(str(values.get("algorithm")), {})
        for name, value in {**preset, **values}.items():
            # In VLM-R1's files `env` maps variables to values. As a word, it names a multi-turn environment.
            if name == "env" and isinstance(value, dict):
                self.variables |= value
                continue
            self.values[_ALIASES.get(name, name)] = value
            self.defaults.discard(name)
            self.places[_ALIASES.get(name, name)] = (places or {}).get(name) or Place(name)

    def place(self, name: str) -> Place:
        return self.places.get(name) or Place(name)
