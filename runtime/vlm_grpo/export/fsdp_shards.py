"""Joining EasyR1's model_world_size_N_rank_R.pt: each rank's state dict of DTensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.export.pickles import RankTensor, Record, load_pickle
from vlm_grpo.export.tensors import Weight, Weights
from vlm_grpo.export.weight_files import foreign, refusal
from vlm_grpo.findings import InputError
from vlm_grpo.models.weights_sample import sample_of


@dataclass(frozen=True)
class _Part:
    """One rank's part of one weight."""

    file: Path
    values: Tensor
    whole_shape: tuple[int, ...]
    dims: tuple[int | None, ...]  # for each axis of the mesh, the dimension that it cuts
    place: tuple[int, ...]  # the rank's coordinates on the mesh

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.whole_shape, self.values.dtype, self.dims

    @property
    def cut(self) -> tuple[int, int]:
        """The dimension that is cut, and which piece this is."""
        cuts = [(dim, index) for dim, index in zip(self.dims, self.place, strict=True) if dim is not None]
        return cuts[0] if cuts else (0, 0)


def read_fsdp_shards(paths: Sequence[Path]) -> Weights:
    ranks = [{name: _part(name, value, path) for name, value in load_pickle(path).items()} for path in paths]
    for path, parts in zip(paths, ranks, strict=True):
        if odd := sorted(parts.keys() ^ ranks[0].keys()):
            raise refusal(foreign(path, f"only one of it and {paths[0].name} has {odd[0]}"))
    return {name: _joined(name, [parts[name] for parts in ranks]) for name in ranks[0]}


def _part(name: Any, value: Any, path: Path) -> _Part:
    if not isinstance(name, str) or not isinstance(value, Tensor):
        raise refusal(foreign(path, f"its entry {name!r:.80} is not a weight"))
    if not isinstance(value, RankTensor):
        return _Part(path, value.detach(), tuple(value.shape), (), ())
    placements, place = value._spec.get("placements"), value._spec.get("mesh").get("_coordinate_on_dim")
    kinds = [type(placement).__name__ for placement in placements]
    if set(kinds) - {"Shard", "Replicate"} or kinds.count("Shard") > 1 or len(kinds) > 2 or place is None:
        message = f"{name} is placed as ({', '.join(kinds)}), as under tensor parallelism or before a reduction."
        fix = "Only Shard and Replicate on an (fsdp) or (ddp, fsdp) mesh can be joined."
        raise InputError("checkpoint-unsupported", message, fix, str(path))
    dims = tuple(_dim_of(placement) for placement in placements)
    return _Part(path, value._local_tensor.detach(), tuple(value.shape), dims, tuple(place))


def _dim_of(placement: Record) -> int | None:
    return placement.get("dim") if type(placement).__name__ == "Shard" else None


def _joined(name: str, parts: list[_Part]) -> Weight:
    first = parts[0]
    pieces: dict[Any, _Part] = {}
    columns = 1 + max(part.place[-1] for part in parts if part.place) if len(first.place) == 2 else 1
    for rank, part in enumerate(parts):
        if part.layout != first.layout:
            raise refusal(foreign(part.file, f"its {name} has another shape or layout than in {first.file.name}"))
        if part.place != ((), (rank,), divmod(rank, columns))[len(part.place)]:
            raise refusal(foreign(part.file, f"it was written by the rank at {list(part.place)} of its mesh"))
        twin = pieces.setdefault(part.cut[1], part)
        if twin is not part and not _alike(twin.values, part.values):
            raise refusal(foreign(part.file, f"its {name} should be a copy of that in {twin.file.name}"))
    dim = first.cut[0]
    if any(axis is not None for axis in first.dims):
        _require_sizes(name, list(pieces.values()), dim)
    # A rank may hold nothing of a small weight.
    tensors = [part.values for part in pieces.values() if part.values.numel()]
    read = partial(torch.cat, tensors, dim) if len(tensors) > 1 else first.values.detach
    return Weight(name, first.whole_shape, first.values.dtype, read, first.file)


def _require_sizes(name: str, pieces: list[_Part], dim: int) -> None:
    """As torch.chunk cuts: equal pieces, rounded up, until nothing is left."""
    length = pieces[0].whole_shape[dim]
    size = -(-length // len(pieces))
    for index, piece in enumerate(pieces):
        held = piece.values.shape[dim] if piece.values.numel() else 0
        if held != min(size, max(0, length - index * size)):
            raise refusal(foreign(piece.file, f"its part of {name} was cut for another number of ranks"))


def _alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(sample_of(one), sample_of(other), 0, 0, equal_nan=True)
