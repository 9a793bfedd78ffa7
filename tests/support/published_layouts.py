"""How published checkpoints name and shape their tensors, written out without the help of transformers' tables."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

_QWEN2 = {"model.visual.": "visual.", "model.language_model.": "model."}
_LLAVA = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""}
_SIGLIP = {"model.vision_tower.": "vision_tower.vision_model.", **_LLAVA}
_PREFIXES = {"qwen2_vl": _QWEN2, "qwen2_5_vl": _QWEN2, "internvl": _LLAVA, "gemma3": _SIGLIP}
_PREFIXES["llava_onevision"] = _SIGLIP
_ORIGINAL_INTERNVL = {
    "vision_tower.": "vision_model.",
    ".encoder.layer.": ".encoder.layers.",
    ".cls_token": ".class_embedding",
    ".position_embeddings": ".position_embedding",
    ".patch_embeddings.projection.": ".patch_embedding.",
    ".attention.projection_layer.": ".attn.proj.",
    ".attention.q_proj.": ".attn.qkv.",
    ".lambda_": ".ls",
    ".layernorm_before.": ".norm1.",
    ".layernorm_after.": ".norm2.",
    "multi_modal_projector.layer_norm.": "mlp1.0.",
    "multi_modal_projector.linear_1.": "mlp1.1.",
    "multi_modal_projector.linear_2.": "mlp1.3.",
}


def published_tensors(model, dtype=torch.float32):
    family, tensors = model.config.model_type, {}
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and is_tied:
            continue
        stays_fp32 = re.search("A_log|linear_attn.norm|e_score_correction_bias", name)
        tensors |= _in_file(family, name, tensor if stays_fp32 else tensor.to(dtype))
    if family.startswith("qwen3_5"):  # one more layer, for multi-token prediction
        last = "model.language_model.layers.1."
        for name, tensor in [item for item in tensors.items() if last in item[0]]:
            name = name.replace(last, "mtp.layers.0.")
            tensors |= _one_per_expert(name, tensor) if ".experts." in name else {name: tensor}
        width = model.config.text_config.hidden_size
        tensors["mtp.fc.weight"] = torch.eye(width, 2 * width, dtype=dtype)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = torch.zeros(width, dtype=dtype)
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def _in_file(family, name, tensor):
    if family == "qwen3_vl_moe" and ".experts." in name:
        return {name: tensor.mT}
    if family == "glm4v_moe" and ".experts." in name:
        return _one_per_expert(name, tensor)
    for in_memory, in_file in _PREFIXES.get(family, {}).items():
        if name.startswith(in_memory):
            return {in_file + name.removeprefix(in_memory): tensor}
    return {name: tensor}


def _one_per_expert(name, tensor):
    stem, _, stack = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else ("down_proj",)
    return {
        f"{stem}.{expert}.{part}.weight": matrix
        for expert, stacked in enumerate(tensor)
        for part, matrix in zip(parts, stacked.chunk(len(parts)), strict=True)
    }


def write_weights(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def layout_of(folder):
    return {name: t.shape for file in folder.glob("model*.safetensors") for name, t in load_file(file).items()}


def original_internvl_name(name):
    for converted, original in _ORIGINAL_INTERNVL.items():
        name = name.replace(converted, original)
    return name


def original_internvl_tensors(converted):
    """From those of an -hf checkpoint."""
    tensors = {}
    for name, tensor in converted.items():
        if ".attention.q_proj." in name:
            tensor = torch.cat([converted[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        if not re.search(r"\.attention\.[kv]_proj\.", name):
            tensors[original_internvl_name(name)] = tensor
    return tensors


def edit_json(path, **changes):
    """A value of None removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if k not in changes or v is not None}))
