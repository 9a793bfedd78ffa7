"""The shapes of common published models, so that `plan` needs no download for them.

An entry has only the values that decide the sizes of tensors. It cannot be used to load the model.
"""

from typing import Any

Values = dict[str, Any]


def _text(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, **more: Any) -> Values:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        **more,
    }


def _model(model_type: str, text: Values, vision: Values, tied: bool, **more: Any) -> Values:
    tying = {"tie_word_embeddings": tied}
    return {"model_type": model_type, "text_config": text | tying, "vision_config": vision, **tying, **more}


def _rope(*sections: int, **more: Any) -> Values:
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(sections), **more}}


def _qwen2(text: Values, tied: bool = False) -> Values:
    vision = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": text["hidden_size"]}
    return _model("qwen2_vl", text | _rope(16, 24, 24) | {"max_position_embeddings": 32768}, vision, tied)


def _qwen25(text: Values, tower_mlp: int, tied: bool = False) -> Values:
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": tower_mlp, "num_heads": 16}
    vision["out_hidden_size"] = text["hidden_size"]
    return _model("qwen2_5_vl", text | _rope(16, 24, 24) | {"max_position_embeddings": 128000}, vision, tied)


# The towers of Qwen3-VL and Qwen3.5.
_SMALL = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_MEDIUM = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
_LARGE = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}


def _qwen3(text: Values, tower: Values, tied: bool = False) -> Values:
    deepstack = [8, 16, 24] if tower is _LARGE else [5, 11, 17]
    vision = tower | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": deepstack}
    text = text | _rope(24, 20, 20) | {"head_dim": 128, "max_position_embeddings": 262144}
    return _model("qwen3_vl_moe" if "num_experts" in text else "qwen3_vl", text, vision, tied)


def _qwen35(text: Values, value_heads: int, tower: Values, tied: bool = False) -> Values:
    """Every fourth layer has full attention. The others have linear attention."""
    text = text | _rope(11, 11, 10, partial_rotary_factor=0.25)
    text |= {"head_dim": 256, "max_position_embeddings": 262144, "full_attention_interval": 4}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    vision = tower | {"out_hidden_size": text["hidden_size"]}
    return _model("qwen3_5_moe" if "num_experts" in text else "qwen3_5", text, vision, tied)


def _experts(count: int, width: int) -> Values:
    return {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": width}


def _internvl3(text: Values) -> Values:
    vision = {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096, "attention_bias": True}
    return _model("internvl", text | {"model_type": "qwen2", "max_position_embeddings": 32768}, vision, False)


_QWEN35_27B = _qwen35(_text(64, 5120, 17408, 24, 4, 248320), 48, _LARGE)
_QWEN35_35B = _qwen35(
    _text(40, 2048, 512, 16, 2, 248320, shared_expert_intermediate_size=512, **_experts(256, 512)), 32, _LARGE
)
_QWEN3_VL = {
    "2B": _qwen3(_text(28, 2048, 6144, 16, 8, 151936), _MEDIUM, tied=True),
    "4B": _qwen3(_text(36, 2560, 9728, 32, 8, 151936), _MEDIUM, tied=True),
    "8B": _qwen3(_text(36, 4096, 12288, 32, 8, 151936), _LARGE),
    "32B": _qwen3(_text(64, 5120, 25600, 64, 8, 151936), _LARGE),
    "30B-A3B": _qwen3(_text(48, 2048, 6144, 32, 4, 151936, **_experts(128, 768)), _LARGE),
}

PUBLISHED: dict[str, Values] = {
    "Qwen/Qwen2-VL-2B-Instruct": _qwen2(_text(28, 1536, 8960, 12, 2, 151936), tied=True),
    "Qwen/Qwen2-VL-7B-Instruct": _qwen2(_text(28, 3584, 18944, 28, 4, 152064)),
    "Qwen/Qwen2.5-VL-3B-Instruct": _qwen25(_text(36, 2048, 11008, 16, 2, 151936), 3420, tied=True),
    "Qwen/Qwen2.5-VL-7B-Instruct": _qwen25(_text(28, 3584, 18944, 28, 4, 152064), 3420),
    "Qwen/Qwen2.5-VL-32B-Instruct": _qwen25(_text(64, 5120, 27648, 40, 8, 152064), 3456),
    "Qwen/Qwen2.5-VL-72B-Instruct": _qwen25(_text(80, 8192, 29568, 64, 8, 152064), 3456),
    **{
        f"Qwen/Qwen3-VL-{size}-{kind}": one for size, one in _QWEN3_VL.items() for kind in ("Instruct", "Thinking")
    },
    "Qwen/Qwen3.5-0.8B": _qwen35(_text(24, 1024, 3584, 8, 2, 248320), 16, _SMALL, tied=True),
    "Qwen/Qwen3.5-2B": _qwen35(_text(24, 2048, 6144, 8, 2, 248320), 16, _MEDIUM, tied=True),
    "Qwen/Qwen3.5-4B": _qwen35(_text(32, 2560, 9216, 16, 4, 248320), 32, _MEDIUM, tied=True),
    "Qwen/Qwen3.5-9B": _qwen35(_text(32, 4096, 12288, 16, 4, 248320), 32, _LARGE),
    "Qwen/Qwen3.5-27B": _QWEN35_27B,
    "Qwen/Qwen3.5-35B-A3B": _QWEN35_35B,
    "Qwen/Qwen3.6-27B": _QWEN35_27B,
    "Qwen/Qwen3.6-35B-A3B": _QWEN35_35B,
    "OpenGVLab/InternVL3-2B-hf": _internvl3(_text(28, 1536, 8960, 12, 2, 151674)),
    "OpenGVLab/InternVL3-8B-hf": _internvl3(_text(28, 3584, 18944, 28, 4, 151674)),
    "zai-org/GLM-4.1V-9B-Thinking": _model(
        "glm4v",
        _text(40, 4096, 13696, 32, 2, 151552, max_position_embeddings=65536)
        | _rope(8, 12, 12, partial_rotary_factor=0.5),
        {"depth": 24, "hidden_size": 1536, "intermediate_size": 13696, "num_heads": 12, "out_hidden_size": 4096},
        tied=False,
    ),
    "google/gemma-3-4b-it": _model(
        "gemma3",
        _text(34, 2560, 10240, 8, 4, 262208, head_dim=256, sliding_window=1024, max_position_embeddings=131072),
        {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
        | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        tied=True,
    ),
    "HuggingFaceTB/SmolVLM-256M-Instruct": _model(
        "idefics3",
        _text(30, 576, 1536, 9, 3, 49280, model_type="llama", max_position_embeddings=8192),
        {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
        | {"image_size": 512, "patch_size": 16},
        tied=False,
        scale_factor=4,
        pad_token_id=None,
    ),
}
