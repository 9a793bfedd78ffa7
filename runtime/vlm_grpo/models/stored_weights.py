"""A model whose weights stay in its files until an engine asks for them, so that a rank reads only its shard.

Each parameter of such a model is a placeholder that takes no memory. Read its values with `values_of`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, dot_natural_key

from vlm_grpo.models.file_layout import NameReader
from vlm_grpo.models.weights_sample import sample_of, sample_stride

_ATTRIBUTE = "vlm_grpo_stored"


@dataclass(frozen=True)
class _Stored:
    """Views of memory-mapped files. Joined on their first axis, they hold the weight's values in order."""

    pieces: Sequence[Tensor]
    is_per_expert: bool = False  # if so, each row of the weight has pieces of its own

    def part(self, rows: range, of_rows: int) -> "_Stored":
        if not self.is_per_expert:
            return _Stored([self.pieces[0][rows.start : rows.stop]])
        each = len(self.pieces) // of_rows
        return _Stored(self.pieces[rows.start * each : rows.stop * each], is_per_expert=True)

    def sample(self, stride: int) -> Tensor:
        values, start = [], 0
        for piece in self.pieces:
            values.append(torch.take(piece, torch.tensor(range(-start % stride, piece.numel(), stride)).long()))
            start += piece.numel()
        return torch.cat(values)


def values_of(weight: Tensor, rows: range | None = None) -> Tensor:
    """The weight, or some of its rows, on the host. An ordinary parameter gives its own data."""
    if (stored := getattr(weight, _ATTRIBUTE, None)) is None:
        return weight.data if rows is None else weight.data[rows.start : rows.stop]
    rows = range(len(weight)) if rows is None else rows
    pieces = stored.part(rows, len(weight)).pieces or [torch.empty(0)]
    return torch.cat(pieces).to(weight.dtype).contiguous().view(len(rows), *weight.shape[1:])


def is_placeholder(weight: Tensor) -> bool:
    return hasattr(weight, _ATTRIBUTE)


def part_of_weight(weight: Tensor, rows: range) -> nn.Parameter:
    """A new parameter with some rows of the weight. If the weight is a placeholder, so is the result."""
    part = nn.Parameter(weight.data[rows.start : rows.stop], weight.requires_grad)
    if stored := getattr(weight, _ATTRIBUTE, None):
        setattr(part, _ATTRIBUTE, stored.part(rows, len(weight)))
    return part


def fill(weight: Tensor, values: Tensor) -> None:
    """Makes a placeholder an ordinary parameter."""
    weight.data = values
    vars(weight).pop(_ATTRIBUTE, None)


def sample_values(weight: Tensor) -> Tensor:
    """`sample_of` the weight. Only those values are read."""
    stored = getattr(weight, _ATTRIBUTE, None)
    return sample_of(weight) if stored is None else stored.sample(sample_stride(weight)).to(weight.dtype)


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that takes no memory.

    Its values are NaN, so code that reads the weight directly gets a visibly wrong result.
    """
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def attach_files(model: Any, files: Iterable[str]) -> bool:
    """Turns a model on the meta device into one that reads from `files`.

    Returns False, and changes nothing, if some weight needs a conversion that cannot be done by rows.
    """
    stored, cpu = _stored_weights(model, files), torch.device("cpu")
    state = model.state_dict(keep_vars=True)
    by_tensor = {id(state[name]): found for name, found in stored.items() if found}
    if not all(id(tensor) in by_tensor for tensor in state.values()):
        return False
    replacements: dict[int, Tensor] = {}
    for meta in state.values():
        if id(meta) not in replacements:
            own = nn.Parameter(placeholder(meta.shape, meta.dtype, cpu), meta.requires_grad)
            setattr(own, _ATTRIBUTE, by_tensor[id(meta)])
            if not (meta.ndim and isinstance(meta, nn.Parameter)):  # a scalar or a buffer is read at once
                fill(own, values_of(own) if meta.ndim else by_tensor[id(meta)].pieces[0].to(meta.dtype, copy=True))
            replacements[id(meta)] = own if isinstance(meta, nn.Parameter) else own.data
    _compute_buffers(model, state.keys())
    for name, meta in state.items():
        _set(model, name, replacements[id(meta)])
    # from_pretrained ties two weights that are both in the files only if they are equal, and cannot see that here.
    for target, source in list(model.all_tied_weights_keys.items()):
        if state[target] is not state[source]:
            if torch.equal(by_tensor[id(state[target])].pieces[0], by_tensor[id(state[source])].pieces[0]):
                _set(model, target, replacements[id(state[source])])
            else:
                del model.all_tied_weights_keys[target]
    return True


def _stored_weights(model: Any, files: Iterable[str]) -> dict[str, _Stored | None]:
    names, state = NameReader(model), model.state_dict()
    tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
    sources: defaultdict[str, defaultdict[str | None, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = names.converted(key)
        if name in state:
            sources[name][pattern].append(tensors[key])
    return {name: _joined(found, names, state[name].shape) for name, found in sources.items()}


def _joined(sources: dict[Any, list[Tensor]], names: NameReader, shape: torch.Size) -> _Stored | None:
    """What transformers' conversion gives, without copying anything."""
    pattern, (first, *_) = next(iter(sources.items()))
    converter = pattern and names.converter_of(pattern)
    match converter.operations if converter else []:
        case []:
            stored = _Stored([first])
        case [Transpose() as swap]:
            is_swapped = not (swap.check_dims and first.shape == shape)
            stored = _Stored([first.transpose(swap.dim0, swap.dim1) if is_swapped else first])
        case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)]:
            experts = zip(*(sources[one] for one in converter.source_patterns), strict=True)
            stored = _Stored([piece for pieces in experts for piece in pieces], is_per_expert=True)
        case _:
            return None
    return stored if sum(piece.numel() for piece in stored.pieces) == math.prod(shape) else None


def _compute_buffers(model: Any, in_files: Iterable[str]) -> None:
    """Computes the buffers that no file holds, such as rotary frequencies, as from_pretrained does."""
    for name in dict(model.named_buffers(remove_duplicate=False)).keys() - in_files:
        _set(model, name, torch.empty_like(model.get_buffer(name), device="cpu"))
        model.get_submodule(name.rpartition(".")[0])._is_hf_initialized = False
    model.initialize_weights()


def _set(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, own_name = name.rpartition(".")
    setattr(model.get_submodule(path), own_name, tensor)
