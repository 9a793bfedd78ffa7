"""Writes weights one shard at a time, and verifies the written files against their source."""

import itertools
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from vlm_grpo.core.console import Console
from vlm_grpo.core.files import copy_folder_permissions
from vlm_grpo.core.findings import InputError, RunError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.models.source import ModelSource, reading_model
from vlm_grpo.tools.export.layout import Layout
from vlm_grpo.tools.export.stored_json import write_object
from vlm_grpo.tools.export.tensors import Weights, read_files

_LAYER = re.compile(r".*?\.\d+(?=\.)")
_CHUNK = 2**24  # values processed at a time; a complete embedding table would need too much memory


@dataclass(frozen=True)
class Change:
    """How the exported weights differ from those of the base model."""

    weights: int  # how many weights differ in the exported dtype
    kept: float  # 1 - (norm of the rounding error / norm of the change)


def write_model(
    folder: Path, weights: Weights, layout: Layout, shard_bytes: int, stop: StopRequest, console: Console
) -> None:
    total = sum(weight.num_bytes for weight in weights.values())
    if total > (free := shutil.disk_usage(folder).free):
        message = f"The export needs {total / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free."
        raise RunError("save-failed", message, "Free some space, or choose another --output_dir.")
    plan = _plan(weights, shard_bytes)
    index: dict[str, str] = {}
    with console.counting("Writing and verifying shards", len(plan)) as advance:
        for number, names in enumerate(plan, 1):
            stop.check()
            part = f"-{number:05d}-of-{len(plan):05d}" if len(plan) > 1 else ""
            path = folder / f"model{part}.safetensors"
            index |= dict.fromkeys(write_tensors(path, layout.for_files(weights, names)), path.name)
            advance()
    if len(plan) > 1:
        write_object(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": index}
        )


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> list[str]:
    """Write the tensors, and read each one back to verify it."""
    storages = set()
    for name, tensor in tensors.items():
        is_infinite_bound = tensor.ndim == 0 and tensor.isinf()  # Gemma 4 stores the bounds of its clamps
        if not is_infinite_bound and not all(torch.isfinite(chunk).all() for chunk in _chunks(tensor)):
            message = f"{name} has values that are not finite in {str(tensor.dtype).removeprefix('torch.')}."
            fix = "If the run diverged, export an earlier checkpoint. For float16, use another --dtype."
            raise InputError("weights-not-finite", message, fix)
        # safetensors refuses tensors that share memory, as the experts of one stack do.
        is_shared = (storage := tensor.untyped_storage().data_ptr()) in storages
        tensors[name] = tensor.clone(memory_format=torch.contiguous_format) if is_shared else tensor.contiguous()
        storages.add(storage)
    save_file(tensors, path, metadata={"format": "pt"})
    copy_folder_permissions(path)
    written = read_files([path])
    for name, tensor in tensors.items():
        if name not in written or not torch.equal(written[name].read(), tensor):
            message = f"{name} reads back differently from what was written."
            raise RunError("export-corrupt", message, "Check the disk, and export again.", path.name)
    return list(tensors)


def require_loadable(folder: Path, source: ModelSource, checkpoint: Path, may_be_unused: set[str]) -> None:
    """Check that transformers can load the export. Loading to the meta device uses no memory."""
    with reading_model(str(checkpoint)):
        try:
            _, loading = source.family.auto_class.from_pretrained(
                folder,
                device_map="meta",
                use_kernels=False,
                attn_implementation="eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                trust_remote_code=source.hub_kwargs["trust_remote_code"],
            )
        except RuntimeError as error:  # for example, if a stack of experts lacks one expert
            raise ValueError(error) from error
    misshapen = [entry[0] for entry in loading["mismatched_keys"]]
    unexpected = set(loading["unexpected_keys"]) - may_be_unused
    require_none(checkpoint, missing=loading["missing_keys"], unexpected=unexpected, misshapen=misshapen)


def require_none(checkpoint: Path, **names: Any) -> None:
    if faults := [f"{len(found)} {kind}, such as {min(found)}" for kind, found in names.items() if found]:
        message = f"The weights do not fit the model's config: {'; '.join(faults)}."
        fix = "Check that config.json, or --base_model, belongs to the model that was trained."
        raise InputError("weights-mismatch", message, fix, str(checkpoint))


def change_from(base: Weights, weights: Weights, stop: StopRequest) -> Change | None:
    """Returns None if the shapes show that `base` and `weights` are different models."""
    names = [name for name in weights if name in base and base[name].shape == weights[name].shape]
    if 2 * len(names) < len(weights):
        return None
    differing, change, error = 0, 0.0, 0.0
    for name in names:
        stop.check()
        dtype, differs = weights[name].dtype, False
        for exact, start in zip(_chunks(weights[name].read()), _chunks(base[name].read()), strict=True):
            before = start.to(exact.dtype)  # a bfloat16 run started from the base model rounded to bfloat16
            if not torch.equal(exact, before):
                differs = differs or not torch.equal(exact.to(dtype), before.to(dtype))
                change += float((exact.float() - before.float()).square().sum())
                error += float((exact.to(dtype).float() - exact.float()).square().sum())
        differing += differs
    if not differing and len(names) < len(weights):
        return None
    return Change(differing, max(0.0, 1 - math.sqrt(error / change)) if change else 1.0)


def _plan(weights: Weights, shard_bytes: int) -> list[list[str]]:
    """A layer is never split, because one stored tensor may combine several weights of the layer."""
    shards: list[list[str]] = []
    room = 0
    for _, group in itertools.groupby(sorted(weights), lambda name: (_LAYER.match(name) or [name])[0]):
        layer = list(group)
        size = sum(weights[name].num_bytes for name in layer)
        if size > room or not shards:
            shards.append([])
            room = shard_bytes
        shards[-1] += layer
        room -= size
    return shards


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.flatten().split(_CHUNK)
