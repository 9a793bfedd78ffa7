"""A weight that is read only when it is needed, so that the complete model is never in memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm_grpo.core.findings import describe
from vlm_grpo.tools.export.pickles import load_pickle
from vlm_grpo.tools.export.weight_files import damaged, foreign, refusal

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


@dataclass(frozen=True)
class Weight:
    name: str  # the name in the weight's file
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # may be more precise than `dtype`
    file: Path

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def stored(self) -> Tensor:
        return self.read().to(self.dtype)

    def in_dtype(self, dtype: torch.dtype | None) -> "Weight":
        return replace(self, dtype=dtype) if dtype and self.dtype.is_floating_point else self


Weights = dict[str, Weight]


def weight_of(name: str, tensor: Tensor, file: Path) -> Weight:
    return Weight(name, tuple(tensor.shape), tensor.dtype, tensor.detach, file)


def read_files(paths: Sequence[Path]) -> Weights:
    weights: Weights = {}
    for path in paths:
        read = _sharded if path.is_dir() else _safetensors if path.suffix == ".safetensors" else _pickled
        found = read(path)
        if twice := sorted(found.keys() & weights.keys()):
            raise refusal(foreign(path, f"{weights[twice[0]].file.name} also contains {twice[0]}"))
        weights |= found
    return weights


def _safetensors(path: Path) -> Weights:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: Weight(
                    name, tuple(one.get_shape()), _DTYPES[one.get_dtype()], partial(_read, path, name), path
                )
                for name, one in headers.items()
            }
    except (SafetensorError, OSError, KeyError) as error:
        raise refusal(damaged(path, describe(error, 200))) from error


def _sharded(folder: Path) -> Weights:
    """The optimizer state of a checkpoint of format 2."""
    from vlm_grpo.training.checkpoints.shard_files import StoredTensors  # this import is slow

    try:
        stored = StoredTensors(folder)
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise refusal(damaged(folder, describe(error, 200))) from error
    return {
        name: Weight(name, *stored.shape_and_dtype(name), partial(stored.__getitem__, name), folder)
        for name in stored
    }


def _read(path: Path, name: str) -> Tensor:
    # The file is not memory-mapped: each mapping would count the entire file against the memory limits.
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensor(name)


def _pickled(path: Path) -> Weights:
    stored = load_pickle(path)
    if not all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in stored.values()):
        raise refusal(damaged(path, "it contains objects that are not tensors"))
    return {name: weight_of(name, tensor, path) for name, tensor in stored.items()}
