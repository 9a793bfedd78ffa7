"""Replaces EasyR1's `verl.protocol`: a batch of tensors and object arrays.

Errors have the same exception types as in EasyR1.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torch.utils.data import DataLoader

from vlm_grpo.easyr1 import storage


@dataclass
class DataProtoItem:
    batch: TensorDict | None = None
    non_tensor_batch: dict[str, Any] = field(default_factory=dict)
    meta_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class DataProto:
    batch: Any = None  # a TensorDict, or None
    non_tensor_batch: dict[str, NDArray[Any]] = field(default_factory=dict)
    meta_info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.check_consistency()

    def __len__(self) -> int:
        return (
            self.batch.batch_size[0]
            if self.batch is not None
            else len(next(iter(self.non_tensor_batch.values()), ()))
        )

    def __getitem__(self, item: Any) -> DataProto | DataProtoItem:
        if isinstance(item, (int, np.integer)):
            arrays = {key: array[item] for key, array in self.non_tensor_batch.items()}
            return DataProtoItem(None if self.batch is None else self.batch[int(item)], arrays, self.meta_info)
        if isinstance(item, slice):
            return self.slice_select(item.start, item.stop, item.step)
        if isinstance(item, (list, np.ndarray, torch.Tensor)):
            return self.index_select(item)
        raise TypeError(f"A DataProto cannot be indexed by {type(item).__name__}.")

    def check_consistency(self) -> None:
        _require(self.batch is None or len(self.batch.batch_size) == 1, "The batch must have one batch dimension.")
        for key, array in self.non_tensor_batch.items():
            _require(len(array) == len(self), f"{key} has {len(array)} rows, and the batch has {len(self)}.")

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[str, torch.Tensor] | None = None,
        non_tensors: Mapping[str, Any] | None = None,
        meta_info: dict[str, Any] | None = None,
        num_batch_dims: int = 1,
    ) -> DataProto:
        sizes = {tensor.shape[:num_batch_dims] for tensor in (tensors or {}).values()}
        _require(len(sizes) <= 1, f"The tensors differ in batch size: {sorted(map(list, sizes))}.")
        batch = TensorDict(dict(tensors), batch_size=sizes.pop()) if tensors else None
        return cls(
            batch, {key: _object_array(value) for key, value in (non_tensors or {}).items()}, meta_info or {}
        )

    @classmethod
    def from_single_dict(cls, data: Mapping[str, Any], meta_info: dict[str, Any] | None = None) -> DataProto:
        for key, value in data.items():
            if not isinstance(value, (torch.Tensor, np.ndarray)):
                raise ValueError(f"{key} is a {type(value).__name__}, not a tensor or an array.")
        tensors = {key: value for key, value in data.items() if isinstance(value, torch.Tensor)}
        return cls.from_dict(tensors, {key: value for key, value in data.items() if key not in tensors}, meta_info)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> DataProto:
        if self.batch is not None:
            self.batch = self.batch.to(device, non_blocking=non_blocking)
        return self

    def slice_select(self, start: int | None = None, end: int | None = None, step: int | None = None) -> DataProto:
        rows = slice(start, end, step)
        return self._rows(rows, rows)

    def index_select(self, index: Any) -> DataProto:
        rows = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
        rows = np.arange(len(self))[rows if rows.dtype == bool else rows.astype(np.int64)]
        return self._rows(torch.from_numpy(rows), rows)

    def select(
        self,
        batch_keys: Sequence[str] | None = None,
        non_tensor_batch_keys: Sequence[str] | None = None,
        meta_info_keys: Sequence[str] | None = None,
        deepcopy: bool = False,
    ) -> DataProto:
        batch = (
            self.batch
            if batch_keys is None or self.batch is None
            else self.batch.select(*batch_keys, strict=False)
        )
        rest = (_picked(self.non_tensor_batch, non_tensor_batch_keys), _picked(self.meta_info, meta_info_keys))
        return DataProto(batch, *(copy.deepcopy(rest) if deepcopy else rest))

    def pop(
        self,
        batch_keys: Sequence[str] | None = None,
        non_tensor_batch_keys: Sequence[str] | None = None,
        meta_info_keys: Sequence[str] | None = None,
    ) -> DataProto:
        _require(batch_keys is not None, "pop needs batch_keys.")
        taken = self.select(batch_keys, non_tensor_batch_keys or (), meta_info_keys or ())
        # New containers, since slices and selections may share the old ones.
        self.batch = None if self.batch is None else self.batch.exclude(*(batch_keys or ()))
        self.non_tensor_batch = {k: v for k, v in self.non_tensor_batch.items() if k not in taken.non_tensor_batch}
        self.meta_info = {key: value for key, value in self.meta_info.items() if key not in taken.meta_info}
        return taken

    def rename(
        self, old_keys: str | list[str] | None = None, new_keys: str | list[str] | None = None
    ) -> DataProto:
        old, new = ([keys] if isinstance(keys, str) else keys for keys in (old_keys, new_keys))
        if not isinstance(old, list) or not isinstance(new, list):
            raise TypeError("Keys must be a string or a list.")
        if len(old) != len(new):
            raise ValueError(f"There are {len(old)} old keys and {len(new)} new ones.")
        renamed = {key: self.batch[former] for former, key in zip(old, new, strict=True)}
        self.batch = self.batch.exclude(*old).update(renamed)
        return self

    def union(self, other: DataProto) -> DataProto:
        has_rows = [data.batch is not None or data.non_tensor_batch for data in (self, other)]
        if all(has_rows) and len(self) != len(other):
            raise ValueError(f"The batches have {len(self)} and {len(other)} rows.")
        mine, theirs = ({} if data.batch is None else dict(data.batch.items()) for data in (self, other))
        for first, second in ((mine, theirs), (self.non_tensor_batch, other.non_tensor_batch)):
            for key in first.keys() & second.keys():
                if not _same(first[key], second[key]):
                    raise ValueError(f"{key} is in both batches, with different data.")
        for key in self.meta_info.keys() & other.meta_info.keys():
            _require(
                _same(self.meta_info[key], other.meta_info[key]),
                f"{key} is in the meta_info of both batches, with different values.",
            )
        if other.batch is not None:
            self.batch = TensorDict(mine | theirs, batch_size=other.batch.batch_size)
        self.non_tensor_batch = self.non_tensor_batch | other.non_tensor_batch
        self.meta_info = self.meta_info | other.meta_info
        return self

    def chunk(self, chunks: int) -> list[DataProto]:
        _require(len(self) % chunks == 0, f"{len(self)} rows do not divide into {chunks} chunks.")
        size = len(self) // chunks
        return [self.slice_select(number * size, (number + 1) * size) for number in range(chunks)]

    def split(self, split_size: int) -> list[DataProto]:
        _require(len(self) % split_size == 0, f"{len(self)} rows do not divide into parts of {split_size}.")
        return [self.slice_select(start, start + split_size) for start in range(0, len(self), split_size)]

    def make_iterator(
        self,
        mini_batch_size: int,
        epochs: int,
        seed: int | None = None,
        dataloader_kwargs: dict[str, Any] | None = None,
    ) -> Iterator[DataProto]:
        _require(
            len(self) % mini_batch_size == 0, f"{len(self)} rows do not divide into batches of {mini_batch_size}."
        )
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        indices: Any = range(len(self))
        loader = DataLoader(indices, mini_batch_size, generator=generator, **(dataloader_kwargs or {}))
        return (self.index_select(rows) for _ in range(epochs) for rows in loader)

    @staticmethod
    def concat(data: Sequence[DataProto]) -> DataProto:
        batch = None if data[0].batch is None else torch.cat([part.batch for part in data])
        arrays = {
            key: np.concatenate([part.non_tensor_batch[key] for part in data]) for key in data[0].non_tensor_batch
        }
        return DataProto(batch, arrays, data[0].meta_info)

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> DataProto:
        return self.index_select((np.repeat if interleave else np.tile)(np.arange(len(self)), repeat_times))

    def reorder(self, indices: Any) -> None:
        reordered = self.index_select(indices)
        self.batch, self.non_tensor_batch = reordered.batch, reordered.non_tensor_batch

    def print_size(self, prefix: str = "") -> None:
        tensors = 0 if self.batch is None else sum(tensor.nbytes for tensor in self.batch.values())
        arrays = sum(array.nbytes for array in self.non_tensor_batch.values())
        print(f"{prefix} tensors: {tensors / 2**30:.3f} GiB, arrays: {arrays / 2**30:.3f} GiB".strip())

    def save_to_disk(self, filepath: str) -> None:
        tensors = None if self.batch is None else dict(self.batch.items())
        storage.save({"tensors": tensors, "arrays": self.non_tensor_batch, "meta_info": self.meta_info}, filepath)

    @staticmethod
    def load_from_disk(filepath: str) -> DataProto:
        stored = storage.load(filepath)
        return DataProto(DataProto.from_dict(stored["tensors"]).batch, stored["arrays"], stored["meta_info"])

    def _rows(self, tensor_index: Any, array_index: Any) -> DataProto:
        arrays = {key: array[array_index] for key, array in self.non_tensor_batch.items()}
        return DataProto(None if self.batch is None else self.batch[tensor_index], arrays, self.meta_info)


def pad_dataproto_to_divisor(data: DataProto, size_divisor: int) -> tuple[DataProto, int]:
    """Pads by repeating rows from the start of the batch."""
    pad_size = -len(data) % size_divisor
    return (data.index_select(np.arange(len(data) + pad_size) % len(data)) if pad_size else data), pad_size


def unpad_dataproto(data: DataProto, pad_size: int) -> DataProto:
    return data.slice_select(end=len(data) - pad_size)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _object_array(value: Any) -> NDArray[Any]:
    """An array with one element per row, even if the rows are lists of equal length."""
    return (
        value.astype(object, copy=False)
        if isinstance(value, np.ndarray)
        else np.fromiter(value, object, len(value))
    )


def _picked(mapping: dict[str, Any], keys: Sequence[str] | None) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if keys is None or key in keys}


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return torch.equal(a, b)
    if isinstance(a, (np.ndarray, list, tuple)) and isinstance(b, (np.ndarray, list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return bool(a == b)
