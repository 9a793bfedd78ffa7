"""How ranks are started."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vlm_grpo.config.fields import Section, setting
from vlm_grpo.findings import Finding

if TYPE_CHECKING:
    from vlm_grpo.config.schema import Settings


class LaunchSettings(Section):
    """Launching"""

    nproc_per_node: int = setting(1, "Ranks a node.", ge=1, free=True)
    nnodes: int = setting(1, "Nodes.", ge=1, free=True)


def check(settings: Settings) -> Iterator[Finding]:
    yield from ()


def unused(settings: Settings) -> list[tuple[object, str, str]]:
    """When which settings cannot matter, and why."""
    return []
