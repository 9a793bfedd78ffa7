"""Saves tensors, arrays and plain values in files that can be loaded without running any code."""

import pickle
from typing import Any

import numpy as np
import torch

_ARRAY = "__ndarray__"


def save(value: Any, path: str) -> None:
    torch.save(_encoded(value), path)


def load(path: str) -> Any:
    try:
        return _decoded(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(
            f"{path} was not written by vlm-grpo's save_to_disk. "
            "Files that EasyR1 wrote are pickles, which are not loaded because they can run code."
        ) from error


def _encoded(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {_ARRAY: str(value.dtype), "shape": value.shape, "items": _encoded(value.ravel().tolist())}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {key: _encoded(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_encoded, value))
    if value is None or isinstance(value, (torch.Tensor, str, bytes, int, float)):
        return value
    raise TypeError(
        f"A {type(value).__name__} cannot be saved without pickling it; convert it to bytes or an array."
    )


def _decoded(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        return np.fromiter(map(_decoded, value["items"]), value[_ARRAY], len(value["items"])).reshape(
            value["shape"]
        )
    if isinstance(value, dict):
        return {key: _decoded(inner) for key, inner in value.items()}
    return type(value)(map(_decoded, value)) if type(value) in (list, tuple) else value
