"""The job that a launcher sends to its ranks, and the states that they report. Does not import torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_grpo.core.findings import Finding
from vlm_grpo.resolver.dialects.dotted import split_overrides
from vlm_grpo.resolver.dialects.trl import TRL_NAMES
from vlm_grpo.resolver.resolve import Resolved

# Flags that load other settings. The resolved settings already include their effect.
# The resolved settings already include these flags. Ranks could not resolve them again in the same way, because
# their meaning depends on the config file, or on files that other nodes may not have.
_LAYERS = (
    "config",
    "recipe",
    "algorithm",
    "peft_config",
    "external_plugins",
    "reward_funcs",
    "loss_type",
    *TRL_NAMES,
)

SHUTDOWN_SECONDS = 86_400  # how long torchrun lets the ranks save after a signal


@dataclass(frozen=True)
class Job:
    """Ranks get the resolved settings, so they need no config file and the rank count cannot change the batch."""

    command: str
    flags: list[str]  # a command may have flags that are not settings
    settings: dict[str, Any]
    shown: list[Finding]  # already reported by the launcher, so the ranks do not repeat them
    environment: dict[str, str] = field(repr=False)  # may contain secret keys, so it is never written to a file

    @classmethod
    def of(cls, command: str, arguments: Sequence[str], resolved: Resolved, shown: Sequence[Finding]) -> "Job":
        flags = _without(split_overrides(arguments)[1], _LAYERS)
        return cls(command, flags, resolved.settings.model_dump(), list(shown), resolved.environment)

    def changed(self, values: Mapping[str, Any]) -> "Job":
        return replace(self, flags=_without(self.flags, list(values)), settings={**self.settings, **values})


@dataclass(frozen=True)
class Slot:
    """A node's place in a job."""

    ranks: int
    threads: int  # per rank
    node_rank: int = 0
    nodes: int = 1
    master_addr: str = "127.0.0.1"
    master_port: int = 0  # 0 picks a free port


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
        """Whether the rank's command returned a failure. Being stopped by a signal does not count as a failure."""
        return self.result is not None and 0 < self.result["status"] < 128


@dataclass(frozen=True)
class NodeState:
    ranks: list[RankState]  # only the ranks that have started
    has_ended: bool
    failure: Finding | None = None  # of the node itself

    @property
    def has_failed(self) -> bool:
        return bool(self.failure) or any(r.has_failed or not (r.is_alive or r.result) for r in self.ranks)


def through_torchrun(word: str) -> str:
    """Escape an argument for torchrun, which replaces `$$` with `$` and `$local_rank` with a number."""
    return word.replace("$", "$$") if re.search(r"\$(\$|\{?local_rank)", word) else word


def _without(flags: Sequence[str], names: Sequence[str]) -> list[str]:
    kept, is_dropped = [], False
    for word in flags:
        if flag := re.match(r"--([A-Za-z][\w-]*)(=|$)", word):
            is_dropped = flag[1].replace("-", "_") in names
        if not is_dropped:
            kept.append(word)
    return kept
