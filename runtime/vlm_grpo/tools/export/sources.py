"""Reads the weights of an inspected checkpoint, and those of its base model."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from vlm_grpo.core.findings import InputError, describe, raise_errors
from vlm_grpo.models.loading import fingerprint
from vlm_grpo.models.names import is_adapter_folder
from vlm_grpo.models.source import MAX_STACKED_LORAS
from vlm_grpo.tools.export.fsdp_shards import read_fsdp_shards
from vlm_grpo.tools.export.inspection import Inspection, inspect_checkpoint
from vlm_grpo.tools.export.layout import Layout
from vlm_grpo.tools.export.lora import Lora, is_lora, read_lora
from vlm_grpo.tools.export.tensors import Weights, read_files
from vlm_grpo.tools.export.zero_shards import read_zero_shards

_MASTER = "master/"
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.py"]


@dataclass(frozen=True)
class Trained:
    weights: Weights  # by current in-memory names, with LoRA merged and both weights of each tied pair
    lora: Lora | None = None
    base: Weights | None = None  # the weights that the adapter was merged into, if they come from a base model


def find_bases(found: Inspection, name: str | None, required: bool) -> list[Inspection]:
    """The chain of base models, up to the first that is not an adapter. Downloads them only if `required`."""
    bases: list[Inspection] = []
    settings = found.settings
    while not bases or bases[-1].adapter_config:
        try:
            if name is None or len(bases) > MAX_STACKED_LORAS:
                raise ValueError("the checkpoint does not name its base model")
            bases.append(inspect_checkpoint(_folder_of(name, settings, download=required)))
            raise_errors(bases[-1].findings)
        except (OSError, ValueError, InputError) as error:
            if not required:
                return []
            if isinstance(error, InputError):
                raise
            message = f"The export needs the base model, which cannot be opened ({describe(error, 200)})."
            fix = "Name its folder or Hub name in --base_model."
            raise InputError("base-missing", message, fix, name or str(found.path)) from error
        name = bases[-1].base_model
        if settings.get("base_model") and not is_adapter_folder(name or ""):
            name = settings["base_model"]
    return bases


def _folder_of(name: str, settings: dict[str, Any], download: bool) -> Path:
    from huggingface_hub import snapshot_download

    options = settings.get("model_init_kwargs") or {}
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if len(folder.parts) > 2 or name.startswith((".", "/", "~")):
            raise ValueError("there is no such folder")
        where = {"revision": settings.get("model_revision"), "cache_dir": options.get("cache_dir")}
        folder = Path(snapshot_download(name, allow_patterns=_MODEL_FILES, local_files_only=not download, **where))
    return folder / options.get("subfolder", "")


def read_trained(found: Inspection, bases: list[Inspection], layout: Layout, in_fp32: bool = False) -> Trained:
    """`in_fp32` takes the optimizer's master weights where the checkpoint has them."""
    stored = _stored(found, in_fp32)
    if not found.adapter_config and not is_lora(stored):
        weights = layout.renamed(stored)
        return Trained(layout.with_tied(_with_masters(weights, found, layout) if in_fp32 else weights))
    folder = found.path / "lora_adapter" if found.kind == "easyr1" else found.config_folder
    lora = read_lora(stored, folder / "adapter_config.json", layout)
    if found.kind == "easyr1":  # EasyR1's shards also contain the frozen weights
        return Trained(lora.merged_into(layout.with_tied(lora.others)), lora)
    base = read_trained(bases[0], bases[1:], layout).weights
    if found.start_fingerprint and len(bases) == 1:
        _require_same_base(found.start_fingerprint, base, bases[0].path, layout)
    base = lora.base_in_training(base)
    return Trained(lora.merged_into(base), lora, base)


def _stored(found: Inspection, in_fp32: bool) -> Weights:
    if found.kind == "easyr1":
        return read_fsdp_shards(found.weights.paths)
    if found.zero and not found.zero.problems and (in_fp32 or not found.weights.is_complete):
        return read_zero_shards(found.zero)
    return read_files(found.weights.paths)


def _with_masters(weights: Weights, found: Inspection, layout: Layout) -> Weights:
    state = read_files([found.optimizer] if found.optimizer else [])
    named = ((name.removeprefix(_MASTER), weight) for name, weight in state.items() if name.startswith(_MASTER))
    masters = {name: replace(weight, name=name) for name, weight in named}
    if is_lora(masters):  # the weights are the merged model of a LoRA run
        return weights
    # Files store each expert separately, but the optimizer stores the experts stacked.
    stacks = tuple(f"{name.rpartition('.')[0]}." for name in masters.keys() - weights.keys())
    return {name: weight for name, weight in weights.items() if not name.startswith(stacks)} | layout.with_tied(
        masters
    )


def _require_same_base(expected: str, base: Weights, folder: Path, layout: Layout) -> None:
    # If the files store a head that differs from the embeddings, transformers unties it, whatever the config says.
    copies = {
        copy
        for copy, original in layout.tied.items()
        if copy not in base or torch.equal(base[copy].read(), base[original].read())
    }
    weights = layout.model.named_parameters(remove_duplicate=False)
    shapes = {name: tuple(weight.shape) for name, weight in weights if name not in copies}
    if any(name not in base or base[name].shape != shape for name, shape in shapes.items()):
        return  # the files' layout differs from that of the fingerprinted model, as with MoE experts
    if fingerprint(SimpleNamespace(parameters=lambda: (base[name].read() for name in shapes))) != expected:
        message = "These are not the weights that the adapter was trained on."
        raise InputError("base-mismatch", message, "Name the adapter's base model in --base_model.", str(folder))
