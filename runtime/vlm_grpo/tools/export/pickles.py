"""Reads torch files that other programs wrote, with `weights_only`.

Such files refer to classes of torch.distributed and DeepSpeed. Those classes are neither imported nor called: stub
classes store their fields instead. So neither package is needed, and the version that wrote a file is irrelevant.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from vlm_grpo.core.findings import InputError, describe
from vlm_grpo.tools.export.weight_files import damaged, refusal

# Some versions of Python pickle a member of an enum as a call of getattr.
_STUBBED_PREFIXES = ("torch.distributed.", "deepspeed.", "builtins.getattr")


class Record:
    """A stub that stores its pickled state and runs no code."""

    state: Any = None

    def __new__(cls, *_arguments: Any) -> "Record":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def get(self, name: str) -> Any:
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return next((part[name] for part in parts if isinstance(part, dict) and name in part), None)


class RankTensor(torch.Tensor):
    """The stub for DTensor. It has the full tensor's shape, and one rank's part of the values."""

    _local_tensor: torch.Tensor
    _spec: Record

    @classmethod
    def __torch_dispatch__(cls, *_arguments: Any, **_keywords: Any) -> Any:
        return NotImplemented


def load_pickle(path: Path) -> dict[str, Any]:
    """Tensors are memory-mapped from the file, and use no memory until they are read."""
    try:
        with _allowing([]):
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        _require_known(named, path)
        with _allowing([(_stub_class(name), name) for name in named]):
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError, LookupError, TypeError) as error:
        # torch's own message advises loading without `weights_only`, so report the underlying error instead.
        reason = describe(
            error.__context__ if isinstance(error.__context__, pickle.UnpicklingError) else error, 200
        )
        raise refusal(damaged(path, f"it does not load ({reason})")) from error
    if not isinstance(stored, dict):
        raise refusal(damaged(path, "it has no named tensors"))
    return stored


def _require_known(names: list[str], path: Path) -> None:
    if any(name.endswith(".ShardedTensor") for name in names):
        message = f"{path.name} contains ShardedTensors, which FSDP writes when it has no device mesh."
        raise InputError("checkpoint-unsupported", message, "Save it again with a device mesh.", str(path))
    if others := sorted(name for name in names if not name.startswith(_STUBBED_PREFIXES)):
        message = (
            f"{path.name} was not loaded, because it would run code that weights do not need: "
            f"{', '.join(others[:3])}."
        )
        fix = "If you trust the file, convert it to safetensors with the code that wrote it."
        raise InputError("shard-unsafe", message, fix, str(path))


def _stub_class(name: str) -> type:
    short = name.rpartition(".")[2]
    return RankTensor if short == "DTensor" else type(short, (Record,), {})


@contextmanager
def _allowing(classes: list[Any]) -> Iterator[None]:
    """Allow only `classes` and torch's own short list. An imported library may have allowed more classes."""
    others = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(classes)
    try:
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(others)
