"""Tiny random models with real processors, saved as a Hub model is."""

import copy
import shutil

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def chat_template(turn_open, turn_close, image, reply_open, video="", start=""):
    return (
        start + "{% for message in messages %}" + turn_open
        + "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        + "{% if part.type == 'image' %}" + image + "{% elif part.type == 'video' %}" + video
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        + turn_close + "{% endfor %}{% if add_generation_prompt %}" + reply_open + "{% endif %}"
    )  # fmt: skip


def chatml(image, video="", prefill=""):
    return chat_template(
        "<|im_start|>{{ message.role }}\n",
        "<|im_end|>\n",
        image,
        "{{ '<|im_start|>assistant\\n' }}" + prefill,
        video,
    )


def byte_tokenizer(specials, eos, **named):
    """One token a byte, then the special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, pad_token=eos, extra_special_tokens=named
    )


def text_config(tokenizer, **extra):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        # Large enough for positions and images to matter, as they do in a trained model.
        "initializer_range": 0.1,
        "attention_dropout": 0.3,  # the trainer must keep it off
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
        **extra,
    }


def mrope(sections, **extra):
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **extra}


def idefics3(model_type):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    specials = ["<|im_start|>", "<|im_end|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>"]
    tokenizer = byte_tokenizer([*specials, "<global-img>", *tiles], "<|im_end|>")
    template = chat_template(
        "{{ message.role | capitalize }}: ", "<end_of_utterance>\n", "<image>", "Assistant:", start="<|im_start|>"
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    shared = {"tokenizer": tokenizer, "image_seq_len": 4, "chat_template": template}
    if model_type == "smolvlm":
        processor = hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(**sizes), video_processor=hf.SmolVLMVideoProcessor(**sizes), **shared
        )
    else:
        processor = hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), **shared)
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=vit_config(image_size=32, patch_size=8),
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return config, processor


def vit_config(**extra):
    return {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, **extra}


def qwen(model_type):
    markers = {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    }
    tokenizer = byte_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *markers.values()], "<|im_end|>")
    third = model_type.startswith("qwen3")
    template = chatml(
        "<|vision_start|><|image_pad|><|vision_end|>",
        "<|vision_start|><|video_pad|><|vision_end|>",
        prefill=THINKING if model_type.startswith("qwen3_5") else "",
    )
    patch = 16 if third else 14
    sizes = {"size": {"shortest_edge": 16 * patch**2, "longest_edge": 64 * patch**2}, "patch_size": patch}
    videos = (hf.Qwen3VLVideoProcessor if third else hf.Qwen2VLVideoProcessor)(**copy.deepcopy(sizes))
    kind = (
        hf.Qwen3VLProcessor
        if third
        else hf.Qwen2VLProcessor
        if model_type == "qwen2_vl"
        else hf.Qwen2_5_VLProcessor
    )
    processor = kind(hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos, chat_template=template)

    text = text_config(tokenizer, rope_parameters=mrope([2, 3, 3]))
    vision = {**GRID_VISION, "patch_size": patch}
    if model_type == "qwen2_vl":
        vision = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "mlp_ratio": 2}
    if model_type == "qwen2_5_vl":
        vision |= {"fullatt_block_indexes": [1], "window_size": 56}
    if third:
        text |= {"head_dim": 16, "rope_parameters": mrope([4, 2, 2], mrope_interleaved=True)}
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0] if "_vl" in model_type else []}
    if model_type.startswith("qwen3_5"):
        text |= {
            "layer_types": ["linear_attention", "full_attention"],
            "rope_parameters": mrope([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.5),
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,  # as in the published models from 4B up, a key head serves several
        }
    if model_type.endswith("moe"):
        text |= {**EXPERTS, "norm_topk_prob": True}
    if model_type == "qwen3_5_moe":  # Qwen3-VL has no shared expert, but vLLM would build one from this key
        text |= {"shared_expert_intermediate_size": 32}
    config = hf.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, tie_word_embeddings=True, **ids_of(tokenizer, markers)
    )
    return config, processor


def glm4v(model_type):
    markers = {"image_token_id": "<|image|>", "video_token_id": "<|video|>"}
    for kind in ("image", "video"):
        markers |= {f"{kind}_start_token_id": f"<|begin_of_{kind}|>", f"{kind}_end_token_id": f"<|end_of_{kind}|>"}
    roles = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    tokenizer = byte_tokenizer(["<|endoftext|>", *roles, *markers.values()], "<|endoftext|>")
    image = "<|begin_of_image|><|image|><|end_of_image|>"
    template = chat_template(
        "<|{{ message.role }}|>\n", "", image, "{{ '<|assistant|>\\n' }}", start="[gMASK]<sop>"
    )
    images = hf.Glm4vImageProcessor(size={"shortest_edge": 2 * 56 * 56, "longest_edge": 2 * 112 * 112})
    text = text_config(tokenizer, rope_parameters=mrope([2, 1, 1], partial_rotary_factor=0.5))
    if model_type == "glm4v_moe":
        text |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
        text |= {"use_qk_norm": False}  # only vLLM reads it
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config={**GRID_VISION, "image_size": 56},
        **ids_of(tokenizer, markers),
    )
    return config, hf.Glm4vProcessor(images, tokenizer, hf.Glm4vVideoProcessor(), chat_template=template)


def internvl(model_type):
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    named["video_token"] = "<video>"
    tokenizer = byte_tokenizer(["<|im_start|>", "<|im_end|>", *named.values()], "<|im_end|>", **named)
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    processor = hf.InternVLProcessor(
        images, tokenizer, hf.InternVLVideoProcessor(), 4, chat_template=chatml("{{ '<IMG_CONTEXT>\\n' }}")
    )
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config(tokenizer, model_type="qwen2"),
        vision_config=vit_config(image_size=32, patch_size=8),
        image_seq_length=4,
        image_token_id=tokenizer.context_image_token_id,
    )
    return config, processor


def gemma3(model_type):
    """Sliding windows, and attention in both directions within an image."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = byte_tokenizer(["<eos>", "<start_of_turn>", "<end_of_turn>", *named.values()], "<eos>", **named)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up
    template = chat_template(
        "<start_of_turn>{{ message.role }}\n", "<end_of_turn>", "<start_of_image>", "<start_of_turn>"
    )
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16, "head_dim": 16}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config(tokenizer, **layers),
        vision_config=vit_config(image_size=32, patch_size=8, vision_use_head=False),
        mm_tokens_per_image=4,
        **ids_of(tokenizer, {f"{name}_index": token for name, token in named.items()}),
    )
    return config, hf.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)


def gemma4(model_type):
    """The window is shorter than an image. Layers differ in kv heads, and the last two reuse earlier keys."""
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    specials = ["<eos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|video|>", *named.values()]
    tokenizer = byte_tokenizer(specials, "<eos>", **named)
    template = chat_template("<|turn>{{ message.role }} ", "<turn|>", "<|image|>", "{{ '<|turn>model\\n' }}")
    text = text_config(tokenizer, num_hidden_layers=4, pad_token_id=tokenizer.pad_token_id, head_dim=16)
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24}
    text |= {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    text |= {"num_kv_shared_layers": 2, "final_logit_softcapping": 5.0, "use_bidirectional_attention": "vision"}
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    if model_type == "gemma4":
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
        vision = vit_config(num_key_value_heads=2, head_dim=16, position_embedding_size=128, **patches)
        vision |= {"use_clipped_linears": True, "default_output_length": 70}
    else:
        vision = {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 70, **patches}
    markers = {f"{kind}_token_id": f"<|{kind}|>" for kind in ("image", "video", "audio")}
    markers |= {f"{name}_id": named[name] for name in ("boi_token", "eoi_token", "boa_token")}
    config = hf.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, **ids_of(tokenizer, markers)
    )
    family = "Gemma4" if model_type == "gemma4" else "Gemma4Unified"
    audio, images, videos, processor = (
        getattr(hf, family + part)
        for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor")
    )
    images = images(max_soft_tokens=70, **patches)
    return config, processor(audio(), images, tokenizer, videos(), chat_template=template, image_seq_length=70)


def llava_onevision(model_type):
    tokenizer = byte_tokenizer(["<|im_start|>", "<|im_end|>", "<image>", "<video>"], "<|im_end|>")
    grids = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32], [64, 64]]}
    images = hf.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, **grids)
    processor = hf.LlavaOnevisionProcessor(
        images, tokenizer, hf.LlavaOnevisionVideoProcessor(), 4, "full", chat_template=chatml("<image>")
    )
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config(tokenizer, model_type="qwen2"),
        vision_config=vit_config(
            image_size=32, patch_size=16, model_type="siglip_vision_model", vision_use_head=False
        ),
        **grids,
        **ids_of(tokenizer, {"image_token_index": "<image>", "video_token_index": "<video>"}),
    )
    return config, processor


def llava(model_type):
    """No adapter of ours; the tests and the manual write one for it."""
    tokenizer = byte_tokenizer(["<|im_start|>", "<|im_end|>", "<image>"], "<|im_end|>")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = hf.LlavaProcessor(
        images, tokenizer, 16, "default", chat_template=chatml("<image>"), num_additional_image_tokens=1
    )
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=vit_config(image_size=32, patch_size=16, model_type="clip_vision_model"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, processor


def text_only(model_type):
    tokenizer = byte_tokenizer(["<|im_start|>", "<|im_end|>"], "<|im_end|>")
    # As in real text models, the content must be a string.
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + ' ' + m.content + '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    extra = {"qwen3_moe": EXPERTS, "mistral": {"sliding_window": 8}, "gemma2": {"final_logit_softcapping": 2.0}}
    return hf.AutoConfig.for_model(
        model_type, **text_config(tokenizer, head_dim=16, **extra.get(model_type, {}))
    ), tokenizer


def ids_of(tokenizer, tokens):
    return {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


THINKING = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
GRID_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_VL = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
TEXT_ONLY = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2"]
BUILDERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), idefics3),
    **dict.fromkeys(QWEN_VL, qwen),
    **{builder.__name__: builder for builder in (glm4v, internvl, gemma3, gemma4, llava, llava_onevision)},
    "glm4v_moe": glm4v,
    "gemma4_unified": gemma4,
    **dict.fromkeys(TEXT_ONLY, text_only),
}
# One random token in ten ends a reply, so that the lengths in a group differ.
EXTRA_END_TOKENS = list(range(200, 226))


def with_spaces(model, folder):
    """A copy of a tiny model without the extra end tokens, one of which is the space."""
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("generation_config.json"))


def save_tiny_model(model_type, folder, seed=0):
    config, processor = BUILDERS[model_type](model_type)
    torch.manual_seed(seed)
    model = (hf.AutoModelForCausalLM if model_type in TEXT_ONLY else hf.AutoModelForImageTextToText).from_config(
        config
    )
    if model_type == "gemma3":  # it starts at zero, which would hide the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, a recurrent state forgets each token within the next few
            weight.data = torch.linspace(-6, -1, len(weight))
    for name, buffer in model.named_buffers():  # saved with the weights, and not at their defaults when published
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += 0.2 * torch.rand_like(buffer)
    # Like Qwen2.5-VL's own, this config would make every reply of a group the same.
    model.generation_config = hf.GenerationConfig(
        do_sample=True, top_k=1, temperature=0.1, repetition_penalty=1.05, eos_token_id=EXTRA_END_TOKENS
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
