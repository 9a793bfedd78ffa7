"""Joins EasyR1's model_world_size_N_rank_R.pt files. Each file is one rank's state dict of DTensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.core.findings import InputError
from vlm_grpo.models.weights_sample import sample_of
from vlm_grpo.tools.export.pickles import RankTensor, Record, load_pickle
from vlm_grpo.tools.export.tensors import Weight, Weights
from vlm_grpo.tools.export.weight_files import foreign, refusal


@dataclass(frozen=True)
class _Part:
    """One rank's part of one weight."""

    file: Path
    values: Tensor
    full_shape: tuple[int, ...]
    dims: tuple[int | None, ...]  # for each axis of the mesh, the tensor dimension that it shards
    coordinates: tuple[int, ...]  # the rank's coordinates on the mesh

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.full_shape, self.values.dtype, self.dims

    @property
    def shard(self) -> tuple[int, int]:
        """The sharded dimension, and the index of this shard along it."""
        shards = [(dim, index) for dim, index in zip(self.dims, self.coordinates, strict=True) if dim is not None]
        return shards[0] if shards else (0, 0)


def read_fsdp_shards(paths: Sequence[Path]) -> Weights:
    ranks = [{name: _part(name, value, path) for name, value in load_pickle(path).items()} for path in paths]
    for path, parts in zip(paths, ranks, strict=True):
        if unshared := sorted(parts.keys() ^ ranks[0].keys()):
            raise refusal(foreign(path, f"{unshared[0]} is in this file or in {paths[0].name}, but not in both"))
    return {name: _joined(name, [parts[name] for parts in ranks]) for name in ranks[0]}


def _part(name: Any, value: Any, path: Path) -> _Part:
    if not isinstance(name, str) or not isinstance(value, Tensor):
        raise refusal(foreign(path, f"its entry {name!r:.80} is not a weight"))
    if not isinstance(value, RankTensor):
        return _Part(path, value.detach(), tuple(value.shape), (), ())
    placements, coordinates = value._spec.get("placements"), value._spec.get("mesh").get("_coordinate_on_dim")
    kinds = [type(placement).__name__ for placement in placements]
    if set(kinds) - {"Shard", "Replicate"} or kinds.count("Shard") > 1 or len(kinds) > 2 or coordinates is None:
        message = (
            f"{name} has the placements ({', '.join(kinds)}), "
            "which come from tensor parallelism or a pending reduction."
        )
        fix = "Only Shard and Replicate on an (fsdp) or (ddp, fsdp) mesh can be joined."
        raise InputError("checkpoint-unsupported", message, fix, str(path))
    dims = tuple(_dim_of(placement) for placement in placements)
    return _Part(path, value._local_tensor.detach(), tuple(value.shape), dims, tuple(coordinates))


def _dim_of(placement: Record) -> int | None:
    return placement.get("dim") if type(placement).__name__ == "Shard" else None


def _joined(name: str, parts: list[_Part]) -> Weight:
    first = parts[0]
    pieces: dict[Any, _Part] = {}
    columns = (
        1 + max(part.coordinates[-1] for part in parts if part.coordinates) if len(first.coordinates) == 2 else 1
    )
    for rank, part in enumerate(parts):
        if part.layout != first.layout:
            raise refusal(
                foreign(part.file, f"its {name} differs in shape or layout from that in {first.file.name}")
            )
        if part.coordinates != ((), (rank,), divmod(rank, columns))[len(part.coordinates)]:
            raise refusal(
                foreign(part.file, f"it was written by the rank at {list(part.coordinates)} of its mesh")
            )
        replica = pieces.setdefault(part.shard[1], part)
        if replica is not part and not _samples_equal(replica.values, part.values):
            raise refusal(foreign(part.file, f"its {name} should be a copy of that in {replica.file.name}"))
    dim = first.shard[0]
    if any(axis is not None for axis in first.dims):
        _require_sizes(name, list(pieces.values()), dim)
    # For a small weight, a rank's shard may be empty.
    tensors = [part.values for part in pieces.values() if part.values.numel()]
    read = partial(torch.cat, tensors, dim) if len(tensors) > 1 else first.values.detach
    return Weight(name, first.full_shape, first.values.dtype, read, first.file)


def _require_sizes(name: str, pieces: list[_Part], dim: int) -> None:
    """Check the sizes against torch.chunk: equal pieces, rounded up, so the last may be short or empty."""
    length = pieces[0].full_shape[dim]
    size = -(-length // len(pieces))
    for index, piece in enumerate(pieces):
        held = piece.values.shape[dim] if piece.values.numel() else 0
        if held != min(size, max(0, length - index * size)):
            raise refusal(foreign(piece.file, f"its part of {name} was sharded for a different world size"))


def _samples_equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(sample_of(one), sample_of(other), 0, 0, equal_nan=True)
