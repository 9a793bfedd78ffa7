"""A folder of tensors that several ranks write together, in torch.distributed.checkpoint's safetensors format.

Only that package's storage classes are used. Its `save` and `load` send pickles between the ranks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

_FILE_BYTES = 2**28  # the writer holds a second copy of one file in memory


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a tensor, on the host."""

    rows: Tensor
    first_row: int = 0


def write_pieces(folder: Path, pieces: Mapping[str, Piece], rank: int) -> list[Path]:
    """Returns the files that this rank wrote."""
    items, file_numbers, size = [], {}, 0
    for name, piece in pieces.items():
        chunk = _chunk(piece.rows.shape, piece.first_row)
        data = TensorWriteData(chunk, TensorProperties(piece.rows.dtype), piece.rows.shape)
        items.append(dcp.WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        file_numbers[name], size = 1 + size // _FILE_BYTES, size + piece.rows.nbytes
    folder.mkdir(parents=True, exist_ok=True)
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # the tensors are on the host, so the writer needs no device
    plan = dcp.SavePlan(items, {"fqn_to_index_mapping": file_numbers, "shard_index": rank + 1})
    results = writer.write_data(plan, _PieceSource(pieces)).wait()
    return sorted({folder / result.storage_data.relative_path for result in results})


class StoredTensors(Mapping[str, Tensor]):
    """Reads a tensor, or some of its rows, when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._reader = dcp.HuggingFaceStorageReader(str(folder))
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self._stored: dict[str, Any] = metadata.state_dict_metadata

    def rows(self, name: str, wanted: range) -> Tensor:
        return self._read(name, torch.Size([len(wanted), *self._stored[name].size[1:]]), wanted.start)

    def shape_and_dtype(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        return tuple(self._stored[name].size), self._stored[name].properties.dtype

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name, self._stored[name].size, 0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def _read(self, name: str, shape: torch.Size, first_row: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._stored[name].properties.dtype)
        items = create_read_items_for_chunk_list(name, self._stored[name], [_chunk(shape, first_row)])
        if sum(item.lengths.numel() for item in items) != tensor.numel():
            raise ValueError(f"its files do not hold each row of {name} exactly once")
        self._reader.read_data(dcp.LoadPlan(items), _Destination(tensor)).wait()
        return tensor


def _chunk(shape: torch.Size, first_row: int) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([first_row, *[0] * len(shape)][: len(shape)]), shape)


class _PieceSource(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._pieces[write_item.index.fqn].rows


class _Destination(dcp.DefaultLoadPlanner):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._tensor
