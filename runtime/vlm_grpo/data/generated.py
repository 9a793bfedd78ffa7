"""Rows for environments that make their own prompts: `generated@256` in place of a file."""

import re
from typing import Any

from vlm_grpo.core.findings import InputError
from vlm_grpo.data.example import Origin

STUB_PROMPT = "The environment gives the prompt."
_MAX_ROWS = 1_000_000


def generated_name(count: int) -> str:
    return f"generated@{count}"


class GeneratedRows:
    """Held-out rows have fixed seeds. Training rows have no seed, so every step gets new environment states."""

    def __init__(self, name: str, held_out: bool) -> None:
        self.name, self._held_out = name, held_out
        self._count = int(name.partition("@")[2][:20])
        if self._count > _MAX_ROWS:
            fix = "Every epoch has new states, so raise --num_train_epochs instead."
            raise InputError("bad-value", f"At most {_MAX_ROWS:,} rows can be generated.", fix, name)

    @staticmethod
    def is_named(name: str) -> bool:
        return bool(re.fullmatch("generated@[0-9]+", name))

    def __len__(self) -> int:
        return self._count

    def origin(self, index: int) -> Origin:
        return Origin(self.name, index + 1)

    def record(self, index: int) -> Any:
        return {"prompt": STUB_PROMPT, **({"seed": index} if self._held_out else {})}

    def close(self) -> None:
        """Nothing is open."""
