"""Sampling on vLLM."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from vlm_grpo.config.fields import Section, setting
from vlm_grpo.findings import Finding

if TYPE_CHECKING:
    from vlm_grpo.config.schema import Settings


class VllmSettings(Section):
    """vLLM"""

    rollout: Literal["builtin", "vllm", "vllm_server"] | None = setting(None, "The sampler.", free=True)


def check(settings: Settings) -> Iterator[Finding]:
    yield from ()


def unused(settings: Settings) -> list[tuple[object, str, str]]:
    """When which settings cannot matter, and why."""
    return []
