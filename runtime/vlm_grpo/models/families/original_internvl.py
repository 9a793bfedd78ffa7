"""Reading InternVL's original checkpoints as transformers' own InternVL, without their remote code.

VLM-R1 trains and saves this format. The models are the same: only the names, the config's layout and the
processor's files differ.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import (
    AutoTokenizer,
    GotOcr2ImageProcessor,
    InternVLConfig,
    InternVLProcessor,
    InternVLVideoProcessor,
)

from vlm_grpo.core.findings import InputError

MODEL_TYPE = "internvl_chat"

_LANGUAGE_MODELS = {"Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3", "Qwen3MoeForCausalLM": "qwen3_moe"}
_RENAMINGS = (
    (r"^mlp1\.0\.", "multi_modal_projector.layer_norm."),
    (r"^mlp1\.1\.", "multi_modal_projector.linear_1."),
    (r"^mlp1\.3\.", "multi_modal_projector.linear_2."),
    (r"^vision_model\.", "vision_tower."),
    (r"^(vision_tower\.embeddings)\.class_embedding", r"\1.cls_token"),
    (r"^(vision_tower\.embeddings)\.position_embedding$", r"\1.position_embeddings"),
    (r"^(vision_tower\.embeddings)\.patch_embedding\.", r"\1.patch_embeddings.projection."),
    (r"^(vision_tower\.encoder)\.layers\.", r"\1.layer."),
    (r"^(vision_tower\..*)\.ls([12])$", r"\1.lambda_\2"),
    (r"^(vision_tower\..*)\.norm1\.", r"\1.layernorm_before."),
    (r"^(vision_tower\..*)\.norm2\.", r"\1.layernorm_after."),
    (r"^(vision_tower\..*)\.attn\.proj\.", r"\1.attention.projection_layer."),
    (r"^(vision_tower\..*)\.attn\.", r"\1.attention."),
)
_VISION_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("norm_type", "layer_norm_eps", "patch_size"),
)
_IMAGE_TOKENS = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
# Maps the config's `template` to the default system message and the text that follows each message.
_SECOND_GENERATION = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。",
    "<|im_end|>",
)
_CONVERSATIONS = {
    "internvl2_5": (
        "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。",
        "<|im_end|>\n",
    ),
    "Hermes-2": _SECOND_GENERATION,
    "internlm2-chat": _SECOND_GENERATION,
}
_TEMPLATE = r"""{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\n' + system + closing }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.content is string %}{{ message.content }}{% else %}
        {%- for part in message.content %}
            {%- if part.type == 'image' %}{{ '<IMG_CONTEXT>\n' }}{% else %}{{ part.text }}{% endif %}
        {%- endfor %}
    {%- endif %}
    {{- closing }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def converted_config(stored: Mapping[str, Any], name: str, hub_kwargs: Mapping[str, Any]) -> Any:
    _require_convertible(stored, name)
    text, vision = dict(stored["llm_config"]), stored["vision_config"]
    text["model_type"] = _LANGUAGE_MODELS[text["architectures"][0]]
    for key in ("_name_or_path", "auto_map", "attn_implementation", "_attn_implementation_autoset"):
        text.pop(key, None)
    size = stored.get("force_image_size") or vision["image_size"]
    config = InternVLConfig(
        architectures=["InternVLForConditionalGeneration"],
        text_config=text,
        vision_config={key: vision[key] for key in _VISION_KEYS if key in vision}
        | {
            "image_size": size,
            "attention_bias": vision.get("qkv_bias", False),
            "use_qk_norm": vision.get("qk_normalization", True),
        },
        downsample_ratio=stored["downsample_ratio"],
        image_seq_length=int((size // vision["patch_size"] * stored["downsample_ratio"]) ** 2),
        vision_feature_layer=stored.get("select_layer", -1),
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        dtype=stored.get("dtype") or stored.get("torch_dtype"),
    )
    config.image_token_id = _tokenizer(name, config, hub_kwargs).context_image_token_id
    config.name_or_path = name
    return config


def converted_processor(stored: Mapping[str, Any], config: Any, name: str, hub_kwargs: Mapping[str, Any]) -> Any:
    """A processor that tiles images and formats conversations as InternVL's example code and VLM-R1 do."""
    height, width = config.vision_config.image_size
    shared = {
        "size": {"height": height, "width": width},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    tiled = stored.get("dynamic_image_size", True)
    images = GotOcr2ImageProcessor(
        **shared,
        crop_to_patches=True,
        min_patches=stored.get("min_dynamic_patch", 1) if tiled else 1,
        max_patches=stored.get("max_dynamic_patch", 12) if tiled else 1,
    )
    tokenizer = _tokenizer(name, config, hub_kwargs)
    tokenizer.chat_template = None  # this is the language model's template, which InternVL was not trained with
    return InternVLProcessor(
        images, tokenizer, InternVLVideoProcessor(**shared), config.image_seq_length, _chat_template(stored)
    )


def converted_names(name: str) -> list[str]:
    """The tensor's names in a published -hf checkpoint.

    If there are several names, the tensor is split evenly along its first axis.
    """
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    if name.startswith("vision_tower.") and ".attention.qkv." in name:
        return [name.replace(".qkv.", f".{part}_proj.") for part in "qkv"]
    return [name]


def converted_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        names = converted_names(name)
        parts = [part.clone() for part in tensor.chunk(len(names))] if len(names) > 1 else [tensor]
        converted |= zip(names, parts, strict=True)
    return converted


def _require_convertible(stored: Mapping[str, Any], name: str) -> None:
    language = ((stored.get("llm_config") or {}).get("architectures") or ["unknown"])[0]
    if language not in _LANGUAGE_MODELS:
        problem = f"its language model is {language}, and only Qwen models can be read without remote code"
        fix = "Use a Qwen-based InternVL, such as InternVL2_5-4B or InternVL3, or an -hf checkpoint."
    elif stored.get("use_llm_lora") or stored.get("use_backbone_lora"):
        problem, fix = "its weights contain unmerged LoRA layers", "Merge them with InternVL's merge_lora.py."
    elif stored.get("ps_version", "v1") != "v2":
        problem, fix = "its ps_version is not v2, so it orders image tokens differently", "Use InternVL2 or later."
    else:
        return
    raise InputError(
        "model-unsupported", f"This original InternVL checkpoint cannot be used: {problem}.", fix, name
    )


def _tokenizer(name: str, config: Any, hub_kwargs: Mapping[str, Any]) -> Any:
    # The processor requires a video token. Every Qwen vocabulary has this one, so no token is added.
    named = _IMAGE_TOKENS | {"video_token": "<|video_pad|>"}
    options = {**hub_kwargs, "trust_remote_code": False}
    return AutoTokenizer.from_pretrained(name, config=config, extra_special_tokens=named, **options)


def _chat_template(stored: Mapping[str, Any]) -> str | None:
    """Returns None for an unknown conversation format. The user must then pass --chat_template."""
    if stored.get("template") not in _CONVERSATIONS:
        return None
    system, closing = _CONVERSATIONS[stored["template"]]
    values = {"system": stored.get("system_message") or system, "closing": closing}
    lines = [f"{{%- set {key} = {json.dumps(value, ensure_ascii=False)} %}}" for key, value in values.items()]
    return "\n".join([*lines, _TEMPLATE])
