"""Joins DeepSpeed's ZeRO files, without DeepSpeed.

Up to stage 2, each group of parameters is one flat vector, split into one piece per rank. In stage 3, each
parameter is padded and split separately, and the pieces of a rank are concatenated.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.core.findings import describe
from vlm_grpo.models.weights_sample import sample_of
from vlm_grpo.tools.export.pickles import load_pickle
from vlm_grpo.tools.export.tensors import Weight, Weights, weight_of
from vlm_grpo.tools.export.weight_files import ZeroFiles, foreign, refusal

State = dict[str, Any]


def read_zero_shards(files: ZeroFiles) -> Weights:
    """Trained weights are read in fp32, and have the dtype that the model computed in."""
    models = {path: load_pickle(path) for path in files.model_states.paths}
    optims = {}
    for path in files.optim_states.paths:
        with _expecting_zero(path):
            optims[path] = load_pickle(path)["optimizer_state_dict"]
            _require_one_save(path, optims, files.is_stage_3)
    path, model = next(iter(models.items()))
    with _expecting_zero(path):
        weights = _stage_3(models, optims) if files.is_stage_3 else _stage_2(path, model, optims)
        shared = (model.get("shared_params") or {}).items()
        return weights | {copy: replace(weights[name], name=copy) for copy, name in shared if name in weights}


@contextmanager
def _expecting_zero(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise refusal(
            foreign(path, f"it does not have the layout of a ZeRO file ({describe(error, 100)})")
        ) from error


def _require_one_save(path: Path, optims: dict[Path, State], is_stage_3: bool) -> None:
    def signature(optim: State) -> dict[str, Any]:
        inner = optim.get("base_optimizer_state") or optim.get("optimizer_state_dict")
        states = [*inner["state"].values(), *inner["param_groups"]] if isinstance(inner, dict) else []
        return {
            "step": max((int(state.get("step", 0)) for state in states), default=0),
            "number of ranks": optim["partition_count"],
            "size": [len(flat) if is_stage_3 else None for flat in _flats(optim, is_stage_3)],
        }

    first = next(iter(optims))
    for what, value in signature(optims[path]).items():
        if value != signature(optims[first])[what]:
            raise refusal(foreign(path, f"its {what} differs from that of {first.name}"))


def _flats(optim: State, is_stage_3: bool) -> list[Tensor]:
    return optim["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"]


def _stage_2(path: Path, model: State, optims: dict[Path, State]) -> Weights:
    tensors = (model.get("frozen_param_fragments") or {}) | model["module"]
    weights = {name: weight_of(name, tensor, path) for name, tensor in tensors.items()}
    if not optims:
        return weights
    paddings = next(iter(optims.values())).get("param_alignment_paddings")
    for group, shapes in enumerate(model["param_shapes"]):
        flats, start = [_flats(optim, False)[group] for optim in optims.values()], 0
        for index, (name, shape) in enumerate(shapes.items()):
            pieces = _span(flats, start, math.prod(shape))
            _require_agreement(name, tensors[name], dict(zip(optims, pieces, strict=True)))
            weights[name] = replace(weights[name], read=partial(_join, pieces, tuple(shape)))
            start += math.prod(shape) + (paddings[group][index] if paddings else 0)
    return weights


def _require_agreement(name: str, full_weight: Tensor, pieces: dict[Path, Tensor]) -> None:
    """Check the fp32 pieces against the model file, which has a rounded copy of each weight."""
    rest, precision = full_weight.flatten(), torch.finfo(full_weight.dtype)
    for path, piece in pieces.items():
        own, rest = sample_of(rest[: len(piece)]).float(), rest[len(piece) :]
        if not torch.allclose(sample_of(piece).float(), own, precision.eps, precision.tiny, equal_nan=True):
            raise refusal(foreign(path, f"its part of {name} differs from the model file"))
    if len(rest):
        raise refusal(foreign(path, f"it ends before the end of {name}"))


def _stage_3(models: dict[Path, State], optims: dict[Path, State]) -> Weights:
    path, model = next(iter(models.items()))
    for other, state in models.items():
        if any(
            state.get(key) != model.get(key) for key in ("global_steps", "param_shapes", "frozen_param_shapes")
        ):
            raise refusal(foreign(other, f"its step or its weights differ from those of {path.name}"))
    module, weights, start = model["module"], {}, 0
    for name in set(model["buffer_names"]) & module.keys():
        weights[name] = weight_of(name, module[name], path)
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        pieces = [state["frozen_param_fragments"][name] for state in models.values()]
        weights[name] = Weight(name, tuple(shape), pieces[0].dtype, partial(_join, pieces, tuple(shape)), path)
    flats = [_flats(optim, True) for optim in optims.values()]
    for name, shape in (entry for group in model["param_shapes"] for entry in group.items()):
        length = -(-math.prod(shape) // len(flats))
        pieces = [piece for rank in flats for piece in _span(rank, start, length)]
        dtype = module[name].dtype if name in module else torch.float32
        weights[name] = Weight(name, tuple(shape), dtype, partial(_join, pieces, tuple(shape)), path)
        start += length
    if start != sum(map(len, flats[0])):
        raise refusal(foreign(next(iter(optims)), f"its size does not fit the weights that {path.name} lists"))
    return weights


def _span(flats: Sequence[Tensor], start: int, length: int) -> list[Tensor]:
    """For a range in the concatenation of `flats`, the part of that range in each vector."""
    pieces = []
    for flat in flats:
        pieces.append(flat.detach()[max(0, start) : max(0, start + length)])
        start -= len(flat)
    return pieces


def _join(pieces: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    return torch.cat([piece.flatten() for piece in pieces])[: math.prod(shape)].view(shape)
