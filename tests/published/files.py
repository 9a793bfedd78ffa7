"""The published files of each family, with smaller sizes in the config and nothing else changed.

The files come from the folder `models` in VLM_GRPO_SHARED. Its SOURCES.md says what each copy lacks. If a family's
own files are missing, the family's function says what replaces them.
"""

import json
import shutil

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.tiny_models import chatml

WIDTH = 64
_TEXT = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_TEXT["intermediate_size"] = 96
_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": WIDTH}
_VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


class Files:
    def __init__(self, published, folder):
        self.published, self.folder = published, folder

    def read(self, name):
        return json.loads((self.published / name).read_text())

    def write(self, name, value):
        (self.folder / name).write_text(value if isinstance(value, str) else json.dumps(value, indent=1))

    def copy(self, source):
        """Copies all files except the config and the tokenizer."""
        for pattern in ("chat_template.*", "*preprocessor_config.json", "generation_config.json"):
            for file in (self.published / source).glob(pattern):
                shutil.copyfile(file, self.folder / file.name)

    def tokenizer(self, settings, merges="Qwen2_VL/merges.txt"):
        """Writes a tokenizer with the real added tokens at their real ids.

        The vocabulary is built from the merges.
        """
        from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

        added = {int(id_): token for id_, token in settings["added_tokens_decoder"].items()}
        lines = (self.published / merges).read_text().split("\n")
        pairs = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
        words = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)])
        words = [*words, *(f"<unused{number}>" for number in range(min(added) - len(words)))][: min(added)]
        vocabulary = {word: id_ for id_, word in enumerate(words)}
        pairs = [pair for pair in pairs if all(word in vocabulary for word in (*pair, "".join(pair)))]
        tokenizer = Tokenizer(models.BPE(vocabulary, pairs))
        tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
        split = pre_tokenizers.Split(Regex(settings.get("pretokenize_regex", PRETOKENIZE_REGEX)), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        for id_, token in sorted(added.items()):
            tokenizer.add_tokens([AddedToken(token["content"], special=token["special"], normalized=False)])
            assert tokenizer.token_to_id(token["content"]) == id_
        tokenizer.save(str(self.folder / "tokenizer.json"))
        self.write("tokenizer_config.json", settings)


def qwen2(files, family):
    source = "Qwen2_VL" if family == "qwen2_vl" else "Qwen2_5_VL"
    config = files.read(f"{source}/config.json") | _TEXT | {"max_position_embeddings": 32768}
    config.pop("quantization_config", None)  # the copy is of a quantized release
    config["rope_scaling"]["mrope_section"] = [4, 6, 6]
    if family == "qwen2_vl":
        config["vision_config"] |= {"depth": 2, "embed_dim": 64, "num_heads": 2, "hidden_size": WIDTH}
    else:
        config["vision_config"] |= _TOWER | {"fullatt_block_indexes": [1]}
    files.copy(source)
    files.write("config.json", config)
    files.tokenizer(files.read(f"{source}/tokenizer_config.json"))


def qwen3_vl(files, family):
    config = dense = files.read("Qwen3_VL/config.json")
    if family == "qwen3_vl_moe":  # its copy lacks the markers and the rotary sections
        markers = {key: dense[key] for key in ("vision_start_token_id", "vision_end_token_id")}
        config = files.read("Qwen3-VL-30B-A3B-Instruct/config.json") | markers
        config["text_config"] |= _EXPERTS | {
            "num_experts": 4,
            "rope_scaling": dense["text_config"]["rope_scaling"],
        }
    config["text_config"] |= _TEXT
    config["vision_config"] |= _TOWER | {"deepstack_visual_indexes": [0]}
    files.copy("Qwen3_VL")
    files.write("config.json", config)
    files.tokenizer(files.read("Qwen3_VL/tokenizer_config.json"))


def qwen3_5(files, family):
    config = files.read(f"{'Qwen3_5' if family == 'qwen3_5' else 'Qwen3.5-35B-A3B'}/config.json")
    text, tokenizer = config["text_config"], files.read("Qwen3_5/tokenizer_config.json")
    text |= {key: value for key, value in _TEXT.items() if key in text}
    text |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    config["vision_config"] |= _TOWER
    files.copy("Qwen3_5")
    if family == "qwen3_5_moe":  # the large models think by default
        text |= _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24}
        tokenizer["chat_template"] = (files.published / "templates/qwen3_5_think.jinja").read_text()
        files.write("chat_template.jinja", tokenizer["chat_template"])
    files.write("config.json", config)
    files.tokenizer(tokenizer, "Qwen3_5/merges.txt")


def glm4v(files, family):
    """The vocabulary is Qwen's. GLM-4.5V gets GLM-4.1V's tokenizer and template, with its own kind of config."""
    config = files.read("GLM4V/config.json") | _TEXT
    config["rope_scaling"]["mrope_section"] = [2, 3, 3]
    config["vision_config"] |= _TOWER
    if family == "glm4v_moe":
        own = [key for key in config if key.startswith(("image_", "video_", "vision_", "tie_"))]
        text = {key: value for key, value in config.items() if key not in (*own, "architectures")}
        text |= _EXPERTS | {"model_type": "glm4v_moe_text", "eos_token_id": text["eos_token_id"][:3]}
        text |= {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "head_dim": 32}
        text |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "use_qk_norm": False}
        config = {key: config[key] for key in own} | {"model_type": family, "text_config": text}
        config["architectures"] = ["Glm4vMoeForConditionalGeneration"]
    files.copy("GLM4V")
    files.write("config.json", config)
    files.tokenizer(files.read("GLM4V/tokenizer_config.json"))


def _qwen2_language_model(vocabulary, **extra):
    ids = {"vocab_size": vocabulary, "bos_token_id": 151643, "eos_token_id": 151645}
    kind = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    return _TEXT | ids | kind | {"max_position_embeddings": 32768, "rope_theta": 1e6} | extra


def internvl_original(files, _family):
    """InternVL3's tokenizer, and InternVL2's config with InternVL3's kind of language model in it."""
    config = files.read("InternVL2-2B/config.json") | {"template": "internvl2_5"}
    del config["llm_config"]["auto_map"], config["llm_config"]["bias"]
    config["llm_config"] |= _qwen2_language_model(151674, pad_token_id=None)
    config["vision_config"] |= _VIT
    files.copy("InternVL3")
    files.write("config.json", config)
    files.tokenizer(files.read("InternVL3/tokenizer_config.json"))


def internvl(files, _family):
    """No copy of an -hf release is available. As in transformers' converter, the config does not mention tying."""
    text = _qwen2_language_model(151674, rope_scaling={"factor": 2.0, "rope_type": "dynamic"})
    vision = _VIT | {"model_type": "internvl_vision", "attention_bias": True}
    kind = {"architectures": ["InternVLForConditionalGeneration"], "model_type": "internvl"}
    files.write("config.json", kind | {"text_config": text, "vision_config": vision, "torch_dtype": "bfloat16"})
    files.write("generation_config.json", {"bos_token_id": 151643, "eos_token_id": 151645})
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    named["video_token"] = "<video>"
    tokenizer = files.read("InternVL3/tokenizer_config.json") | {"extra_special_tokens": named}
    tokenizer["added_tokens_decoder"]["151674"] = {"content": "<video>", "special": True}
    del tokenizer["chat_template"]
    files.tokenizer(tokenizer)
    files.write("chat_template.jinja", chatml("{{ '<IMG_CONTEXT>\\n' }}"))
    images = {"image_processor_type": "GotOcr2ImageProcessorFast", "size": {"height": 448, "width": 448}}
    files.write("preprocessor_config.json", images | _IMAGENET | {"crop_to_patches": False, "max_patches": 12})
    files.write("processor_config.json", {"processor_class": "InternVLProcessor", "image_seq_length": 256})


def llava_onevision(files, _family):
    """Only the vocabulary is the published one. The tiles are small, and the template takes only lists."""
    tokenizer = files.read("Qwen2_VL/tokenizer_config.json") | {"processor_class": "LlavaOnevisionProcessor"}
    added = {id_: token for id_, token in tokenizer["added_tokens_decoder"].items() if int(id_) <= 151645}
    added |= {"151646": {"content": "<image>", "special": True}, "151647": {"content": "<video>", "special": True}}
    files.tokenizer(
        tokenizer | {"added_tokens_decoder": added, "additional_special_tokens": [], "chat_template": None}
    )
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }} "
        "{% for part in m.content if part.type == 'image' %}<image>{% endfor %}"
        "{% for part in m.content if part.type == 'text' %}{{ '\\n' + part.text }}{% endfor %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    files.write("chat_template.json", {"chat_template": template})
    grids = {"image_grid_pinpoints": [[112 * rows, 112 * columns] for rows in (1, 2) for columns in (1, 2)]}
    vision = _VIT | {"model_type": "siglip_vision_model", "image_size": 112, "patch_size": 14}
    config = {"architectures": ["LlavaOnevisionForConditionalGeneration"], "model_type": "llava_onevision"}
    config |= {"text_config": _qwen2_language_model(152000), "vision_config": vision | {"vision_use_head": False}}
    files.write("config.json", config | grids | {"tie_word_embeddings": False, "torch_dtype": "float16"})
    images = {"image_processor_type": "LlavaOnevisionImageProcessor", "size": {"height": 112, "width": 112}}
    files.write("preprocessor_config.json", images | grids)
    processor = {"processor_class": "LlavaOnevisionProcessor", "vision_feature_select_strategy": "full"}
    files.write("processor_config.json", processor | {"num_image_tokens": 64})


WRITERS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), qwen2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), qwen3_vl),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), qwen3_5),
    **dict.fromkeys(("glm4v", "glm4v_moe"), glm4v),
    **{writer.__name__: writer for writer in (internvl, internvl_original, llava_onevision)},
}
