"""What ranks are asked to do, and what a launcher hears back. No torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_grpo.config.easyr1_syntax import split_overrides
from vlm_grpo.config.resolve import Resolved
from vlm_grpo.findings import Finding

# Flags that lay other settings beneath them. Resolved settings hold their effect already.
_LAYERS = ("config", "recipe", "algorithm")

SHUTDOWN_SECONDS = 86_400  # how long torchrun lets the ranks save after a signal


@dataclass(frozen=True)
class Job:
    """Ranks get the settings as resolved, so they need no config file, and keep the batch on any number."""

    command: str
    flags: list[str]  # the command may have some that are not settings
    settings: dict[str, Any]
    shown: list[Finding]  # what the launcher has reported, and the ranks need not
    environment: dict[str, str] = field(repr=False)  # may hold keys, so it is never written

    @classmethod
    def of(cls, command: str, arguments: Sequence[str], resolved: Resolved, shown: Sequence[Finding]) -> "Job":
        flags = _without(split_overrides(arguments)[1], _LAYERS)
        return cls(command, flags, resolved.settings.model_dump(), list(shown), resolved.environment)

    def changed(self, values: Mapping[str, Any]) -> "Job":
        return replace(self, flags=_without(self.flags, list(values)), settings={**self.settings, **values})


@dataclass(frozen=True)
class Seat:
    """A node's place in a job."""

    ranks: int
    threads: int  # of each rank
    node_rank: int = 0
    nodes: int = 1
    master_addr: str = "127.0.0.1"
    master_port: int = 0  # any free one


@dataclass(frozen=True)
class RankState:
    rank: int
    is_alive: bool
    findings: list[Finding]
    result: dict[str, Any] | None  # the fields of its Outcome, once the command has returned
    exit_code: int | None  # negative for a signal; known only when it is not 0

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    @property
    def has_failed(self) -> bool:
        """Whether its command returned a failure. A stop by a signal is none."""
        return self.result is not None and 0 < self.result["status"] < 128


@dataclass(frozen=True)
class NodeState:
    ranks: list[RankState]  # those that have started
    has_ended: bool
    failure: Finding | None = None  # of the node itself

    @property
    def has_failed(self) -> bool:
        return bool(self.failure) or any(r.has_failed or not (r.is_alive or r.result) for r in self.ranks)


def through_torchrun(word: str) -> str:
    """torchrun takes each argument for a template, in which `$$` is `$` and `$local_rank` is a number."""
    return word.replace("$", "$$") if re.search(r"\$(\$|\{?local_rank)", word) else word


def _without(flags: Sequence[str], names: Sequence[str]) -> list[str]:
    kept, is_dropped = [], False
    for word in flags:
        if flag := re.match(r"--([A-Za-z][\w-]*)(=|$)", word):
            is_dropped = flag[1].replace("-", "_") in names
        if not is_dropped:
            kept.append(word)
    return kept
