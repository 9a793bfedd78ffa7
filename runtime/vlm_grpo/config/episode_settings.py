"""Episodes of several turns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vlm_grpo.config.fields import Section
from vlm_grpo.findings import Finding

if TYPE_CHECKING:
    from vlm_grpo.config.schema import Settings


class EpisodeSettings(Section):
    """Episodes"""


def check(settings: Settings) -> Iterator[Finding]:
    yield from ()


def unused(settings: Settings) -> list[tuple[object, str, str]]:
    """When which settings cannot matter, and why."""
    return []
