"""The settings that a report shows. Reports get shared, so anything that may be a secret is hidden."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.tools.diagnostics.error_lines import without_keys

_SECRET_NAME = re.compile(r"(?i)api_?key|secret|password|authorization|(?<![a-z])token$")
_NAMES_OF_A_RUN = ("output_dir", "run_name")


def non_default_settings(values: Mapping[str, Any]) -> dict[str, str]:
    defaults = Settings().model_dump(mode="json")
    return {name: _shown(name, value) for name, value in values.items() if value != defaults.get(name)}


def differing_settings(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str | None]]:
    """For each setting in which the runs differ, the value in each run. None if a log records no settings."""
    defaults = Settings().model_dump(mode="json")
    # A run from an earlier release lacks the newer settings.
    complete = [defaults | dict(run) if run else None for run in runs]
    known = [run for run in complete if run]
    return {
        name: [_shown(name, run.get(name)) if run else None for run in complete]
        for name in dict.fromkeys(str(name) for run in known for name in run)
        if name not in _NAMES_OF_A_RUN and any(run.get(name) != known[0].get(name) for run in known)
    }


def _shown(name: str, value: Any) -> str:
    return without_keys(str(_hidden({name: value})[name]))


def _hidden(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: "[hidden]" if _SECRET_NAME.search(str(k)) else _hidden(v) for k, v in value.items()}
    return [_hidden(one) for one in value] if isinstance(value, list) else value
