"""The tensors of a checkpoint and of the final model. All files are safetensors, and nothing is pickled.

The save functions here write complete tensors from one rank. All ranks call them, but only the main rank passes a
folder. rank_share.py writes format 2, in which every rank has its own files. Both formats store tensors by name.
"""

import hashlib
import json
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vlm_grpo.core.findings import InputError, describe
from vlm_grpo.distributed.engine import Engine
from vlm_grpo.distributed.optimizer import PendingTensor
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.quantization_record import QuantizedBase, write_record
from vlm_grpo.training.checkpoints.shard_files import StoredTensors
from vlm_grpo.training.learner.learner import Learner

# Each of these two is a folder in format 2. In format 1, it is one file, whose name ends in .safetensors.
OPTIMIZER = "training/optimizer"
MOVED_REFERENCE = "training/reference"
UNFINISHED_ROLLOUT = "training/rollout.jsonl"


def save_policy(engine: Engine, processor: Any, folder: Path | None, with_weights: bool = True) -> None:
    """Save a folder that from_pretrained can load: the model, or with LoRA only the adapter.

    Without `with_weights`, the caller adds the files of the model's weights. An adapter is always saved.
    """
    if not engine.policy.lora:
        if with_weights:
            save_merged_model(engine, processor, folder)
        elif folder:
            _save_model(engine.policy.model, folder, {})
            (folder / "model.safetensors").unlink(missing_ok=True)
            processor.save_pretrained(folder)
        return
    state = {f"base_model.model.{name}": engine.weight(name) for name in engine.policy.trainable()}
    if folder:
        engine.policy.lora.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        write_record(folder, QuantizedBase.of(engine.policy.model))
        processor.save_pretrained(folder)


def save_merged_model(engine: Engine, processor: Any, folder: Path | None) -> None:
    """Save the complete model. LoRA is merged into a copy of each weight, so training can continue."""
    model, weights = engine.policy.model, engine.file_tensors()
    if folder is None:
        deque(weights if engine.is_sharded else (), maxlen=0)
        return
    held = (
        _file_backed(weights, folder) if engine.is_sharded else nullcontext({name: w.cpu() for name, w in weights})
    )
    with held as by_name:
        _save_model(model, folder, by_name | engine.unused_tensors)
    write_record(folder, QuantizedBase.of(model))
    processor.save_pretrained(folder)


def training_state(learner: Learner, reference_moves: bool) -> dict[str, dict[str, PendingTensor]]:
    state = {OPTIMIZER: learner.optimizer.full_state()}
    if reference_moves and learner.reference:
        state[MOVED_REFERENCE] = {
            name: PendingTensor(weight.shape, weight.dtype, partial(learner.reference.runner.weight, name))
            for name, weight in learner.policy.trainable().items()
        }
    return state


def save_training_state(
    state: Mapping[str, Mapping[str, PendingTensor]], folder: Path | None, tick: Callable[[], None]
) -> dict[str, str]:
    """Returns the files' checksums. They are computed while writing, because rereading would take minutes."""
    if folder and state:
        (folder / OPTIMIZER).parent.mkdir()
    files = {f"{name}.safetensors": tensors for name, tensors in state.items()}
    return {name: write_safetensors(tensors, folder and folder / name, tick) for name, tensors in files.items()}


def stored_state(folder: Path, name: str) -> Mapping[str, Tensor]:
    """OPTIMIZER or MOVED_REFERENCE of a checkpoint, in either format."""
    return StoredTensors(folder / name) if (folder / name).is_dir() else _read(folder / f"{name}.safetensors")


def restore_lora(policy: Policy, folder: Path) -> None:
    from peft import set_peft_model_state_dict

    result = set_peft_model_state_dict(policy.lora, _read(folder / "adapter_model.safetensors"))
    if mismatched := [name for name in result.missing_keys if "lora_" in name] + result.unexpected_keys:
        raise _broken(folder, f"its adapter does not fit the model at {mismatched[0]}")


@torch.no_grad()
def restore_training_state(learner: Learner, folder: Path) -> None:
    try:
        learner.optimizer.load_state(stored_state(folder, OPTIMIZER))
        if learner.reference and any(folder.glob(f"{MOVED_REFERENCE}*")):
            for name, weight in stored_state(folder, MOVED_REFERENCE).items():
                learner.reference.runner.set_weight(name, weight)
    except (ValueError, SafetensorError) as error:
        raise _broken(folder, str(error)) from error


def _save_model(model: Any, folder: Path, state: dict[str, Tensor]) -> None:
    # transformers loads generation configs that it refuses to save, such as top_k without do_sample.
    original = model.generation_config
    model.generation_config = type(original)()
    try:
        # `state` is already in the original format, so it must not be converted again.
        model.save_pretrained(folder, state_dict=state, save_original_format=False)
    finally:
        model.generation_config = original
    original.to_json_file(folder / "generation_config.json")


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise _broken(path, describe(error)) from error


def _broken(path: Path, problem: str) -> InputError:
    message = f"The checkpoint cannot be restored: {problem}."
    return InputError(
        "checkpoint-incomplete", message, "Pass an earlier checkpoint in --resume_from_checkpoint.", str(path)
    )


# Writing tensors that are gathered one at a time, without ever holding them all.

_FLUSH_BYTES = 2**30
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.float64: "F64"}
_DTYPE_NAMES |= {torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL"}


def write_safetensors(tensors: Mapping[str, PendingTensor], path: Path | None, tick: Callable[[], None]) -> str:
    """Returns the file's SHA-256. Every rank calls this; those without a path only take part in the gathering.

    The safetensors library's writer needs all tensors in memory. The format is a JSON header, then the data.
    """
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps each tensor aligned
    header, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    start_of_file = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(start_of_file)
    with path.open("wb") if path else nullcontext() as stream, ThreadPoolExecutor(1) as hashing:
        if stream:
            stream.write(start_of_file)
        for _, tensor in ordered:
            tick()
            gathered = tensor.fetch()
            if stream:
                hashed = hashing.submit(digest.update, content := _bytes_of(gathered))
                stream.write(content)
                _flush_periodically(stream, gathered.nbytes)
                hashed.result()
    return digest.hexdigest()


@contextmanager
def _file_backed(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> Iterator[dict[str, Tensor]]:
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


def _flush_periodically(stream: BinaryIO, written: int) -> None:
    """Flush at intervals. One long flush of the optimizer state would look like a hang to the other ranks."""
    if stream.tell() % _FLUSH_BYTES < written:
        stream.flush()
        os.fsync(stream.fileno())


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
