"""Tiny random models with real processors, saved as a Hub model is."""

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
        "max_position_embeddings": 2048,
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
            hf.SmolVLMImageProcessor(**sizes), video_processor=hf.SmolVLMVideoProcessor(), **shared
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
    template = chatml("<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>")
    size = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    processor = hf.Qwen2_5_VLProcessor(
        hf.Qwen2VLImageProcessor(size=size), tokenizer, hf.Qwen2VLVideoProcessor(size=size), chat_template=template
    )
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config(tokenizer, rope_parameters=mrope([2, 3, 3])),
        vision_config={**vision, "fullatt_block_indexes": [1], "window_size": 56},
        tie_word_embeddings=True,
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in markers.items()},
    )
    return config, processor


BUILDERS = {"idefics3": idefics3, "smolvlm": idefics3, "qwen2_5_vl": qwen}
# One random token in ten ends a reply, so that the lengths in a group differ.
EXTRA_END_TOKENS = list(range(200, 226))


def save_tiny_model(model_type, folder, seed=0):
    config, processor = BUILDERS[model_type](model_type)
    torch.manual_seed(seed)
    model = hf.AutoModelForImageTextToText.from_config(config)
    # Like Qwen2.5-VL's own, this config would make every reply of a group the same.
    model.generation_config = hf.GenerationConfig(
        do_sample=True, top_k=1, temperature=0.1, repetition_penalty=1.05, eos_token_id=EXTRA_END_TOKENS
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
