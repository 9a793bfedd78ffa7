"""Writing tensors that are gathered one at a time, without ever holding them all."""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from vlm_grpo.learner.optimizer import PendingTensor

_FLUSH_BYTES = 2**30
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def write_safetensors(tensors: Mapping[str, PendingTensor], path: Path | None, tick: Callable[[], None]) -> str:
    """Returns the file's SHA-256. Every rank calls this; those without a path only take part in the gathering.

    The library's own writer wants all tensors in memory. The format is a JSON header, then their bytes.
    """
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps each aligned
    header, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start_of_file = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(start_of_file)
    with path.open("wb") if path else nullcontext() as stream, ThreadPoolExecutor(1) as hashing:
        if stream:
            stream.write(start_of_file)
        for _, tensor in ordered:
            tick()
            whole = tensor.fetch()
            if stream:
                hashed = hashing.submit(digest.update, content := _bytes_of(whole))
                stream.write(content)
                _flush_now_and_then(stream, whole.nbytes)
                hashed.result()
    return digest.hexdigest()


@contextmanager
def spilled(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> Iterator[dict[str, Tensor]]:
    """The tensors, backed by files in `folder` and not by memory."""
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        mapped = {}
        for number, (name, tensor) in enumerate(tensors):
            path = Path(scratch, str(number))
            with path.open("wb") as stream:
                stream.write(_bytes_of(tensor))
            mapped[name] = torch.from_file(str(path), size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
        try:
            yield mapped
        finally:
            mapped.clear()  # NFS cannot remove a file that is still mapped


def _flush_now_and_then(stream: BinaryIO, written: int) -> None:
    """Left to the end, flushing a whole optimizer would look like a stall to the other ranks."""
    if stream.tell() % _FLUSH_BYTES < written:
        stream.flush()
        os.fsync(stream.fileno())


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
