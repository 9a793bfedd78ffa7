"""The flags of VLM-R1's grpo_rec.py, which specifies its data differently from grpo_jsonl.py."""

from collections.abc import Mapping
from typing import Any

from vlm_grpo.config.fields import split_on_colons
from vlm_grpo.config.yaml_file import YAML_SUFFIXES
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.resolver.dialects.trl import translate_dataset_name
from vlm_grpo.resolver.layers import Layers

_FILES_OF_FOLDERS = {"image_folders": "data_file_paths", "val_image_folders": "val_file_paths"}


def translate_grpo_rec(layers: Layers) -> None:
    _dataset_name(layers)
    translate_dataset_name(layers)  # any other dataset_name is TRL's
    _image_root(layers)


def _dataset_name(layers: Layers) -> None:
    """grpo_jsonl.py also requires dataset_name but never reads it, so data_file_paths takes priority."""
    values = layers.values
    has_files = values.get("data_file_paths") and not layers.place("data_file_paths").recipe
    if has_files or not str(values.get("dataset_name")).lower().endswith(YAML_SUFFIXES):
        return
    layers.add(
        {"data_file_paths": [values.pop("dataset_name")]}, {"data_file_paths": layers.place("dataset_name")}
    )
    if implied := _implied_by_the_script(values):
        layers.add(implied, is_default=True)
        message = f"dataset_name is interpreted as in VLM-R1's grpo_rec.py, which also sets: {', '.join(implied)}."
        fix = "None needed. For another task, name the file in --data_file_paths."
        layers.findings.append(Finding("note", "settings-inferred", message, fix))


def _implied_by_the_script(values: Mapping[str, Any]) -> dict[str, Any]:
    """grpo_rec.py always asks for one box and grades by IoU."""
    if values.get("task_type") not in (None, "rec"):
        return {}
    implied: dict[str, Any] = {"task_type": "rec"}
    if not values.get("reward_method"):
        implied["is_reward_customized_from_vlm_module"] = True
    return {name: value for name, value in implied.items() if values.get(name) is None}


def _image_root(layers: Layers) -> None:
    root, place = layers.values.pop("image_root", None), layers.place("image_root")
    if root is None:
        return
    if isinstance(root, (bool, list, dict)):
        fix = "Pass the folder that the rows' image paths are relative to."
        raise InputError("bad-value", "image_root takes one folder.", fix, place.file, place.line)
    if layers.values.get("image_folders"):
        message = "image_root and image_folders both name the folder of the images."
        raise InputError("settings-conflict", message, "Keep one of them.", place.file, place.line)
    for folders, files in _FILES_OF_FOLDERS.items():
        names = split_on_colons(layers.values.get(files))
        if isinstance(names, list) and not layers.values.get(folders):
            layers.add({folders: [root] * len(names)}, {folders: place})
