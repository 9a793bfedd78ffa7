"""Reading other people's torch files, with `weights_only`.

The classes of torch.distributed and DeepSpeed that such files name are neither imported nor called: inert
stand-ins take their fields. So neither package is needed, and the version that wrote the file does not matter.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from vlm_grpo.export.weight_files import damaged, refusal
from vlm_grpo.findings import InputError, describe

# Some versions of Python pickle a member of an enum as a call of getattr.
_STOOD_IN_FOR = ("torch.distributed.", "deepspeed.", "builtins.getattr")


class Record:
    """Keeps what it was built from, and does nothing."""

    state: Any = None

    def __new__(cls, *_arguments: Any) -> "Record":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def get(self, name: str) -> Any:
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return next((part[name] for part in parts if isinstance(part, dict) and name in part), None)


class RankTensor(torch.Tensor):
    """Stands in for DTensor: it has the whole tensor's shape, and one rank's part of the values."""

    _local_tensor: torch.Tensor
    _spec: Record

    @classmethod
    def __torch_dispatch__(cls, *_arguments: Any, **_keywords: Any) -> Any:
        return NotImplemented


def load_pickle(path: Path) -> dict[str, Any]:
    """Tensors are mapped from the file, and cost no memory until they are read."""
    try:
        with _allowing([]):
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        _require_known(named, path)
        with _allowing([(_stand_in(name), name) for name in named]):
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError, LookupError, TypeError) as error:
        # torch's own text advises loading without restriction.
        reason = describe(
            error.__context__ if isinstance(error.__context__, pickle.UnpicklingError) else error, 200
        )
        raise refusal(damaged(path, f"it does not load ({reason})")) from error
    if not isinstance(stored, dict):
        raise refusal(damaged(path, "it holds no named tensors"))
    return stored


def _require_known(names: list[str], path: Path) -> None:
    if any(name.endswith(".ShardedTensor") for name in names):
        message = f"{path.name} holds ShardedTensors, which FSDP writes when it has no device mesh."
        raise InputError("checkpoint-unsupported", message, "Save it again with a device mesh.", str(path))
    if others := sorted(name for name in names if not name.startswith(_STOOD_IN_FOR)):
        message = f"{path.name} asks to run {', '.join(others[:3])}, which weights do not need. It was not loaded."
        fix = "If you trust it, convert it to safetensors with the code that wrote it."
        raise InputError("shard-unsafe", message, fix, str(path))


def _stand_in(name: str) -> type:
    short = name.rpartition(".")[2]
    return RankTensor if short == "DTensor" else type(short, (Record,), {})


@contextmanager
def _allowing(classes: list[Any]) -> Iterator[None]:
    """Only these, beside torch's own short list: importing a library may have allowed more."""
    others = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(classes)
    try:
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(others)
