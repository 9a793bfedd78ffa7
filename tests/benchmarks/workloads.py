"""What both trainers are asked to do, with its pictures and its model."""

import json
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

QUESTION = (
    "Please provide the bounding box coordinate of the region this sentence describes: the white blood cell."
)
BETA, LEARNING_RATE = 0.04, 1e-6
LORA_R, LORA_ALPHA = 16, 32
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Workload:
    frozen: bool
    tokens: int
    group: int = 8
    prompts: int = 1
    picture: tuple[int, int] = (640, 480)
    model: str = SMOLVLM  # or a shape of random_qwen
    checkpointing: bool = False
    lora: bool = False  # on every linear layer of the language model
    on_gpu: bool = False
    fp32_optimizer: bool = True
    many_sizes: bool = False  # then `picture` has the mean area

    def picture_size(self, index):
        """With many sizes, each step has small and large pictures, of about the same area in all."""
        if not self.many_sizes:
            return self.picture
        # Multiples of an irrational number spread evenly, and never repeat.
        jitter, shape = (index * math.sqrt(number) % 1 for number in (2, 3))
        area = math.prod(self.picture) * (0.5 + (index % self.prompts + jitter) / self.prompts)
        aspect = 2 ** (2 * shape - 1)
        return round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))

    def model_path(self, folder):
        return self.model if self.model == SMOLVLM else str(folder / "model")

    @property
    def processor_kwargs(self):
        return {"do_image_splitting": False} if self.model == SMOLVLM else {}


WORKLOADS = {
    "A": Workload(frozen=True, tokens=32),
    "B": Workload(frozen=False, tokens=32),
    "C": Workload(frozen=True, tokens=256),
    "L": Workload(frozen=True, tokens=32, lora=True),
    "Q": Workload(frozen=True, tokens=32, model="qwen3_5"),
    "G": Workload(
        False, 128, prompts=4, picture=(840, 812), model="3B", checkpointing=True, on_gpu=True, many_sizes=True
    ),
    # G in miniature, to try the script itself without a GPU.
    "g": Workload(False, 8, prompts=4, picture=(168, 140), model="tiny", checkpointing=True, many_sizes=True),
}


def prepare(workload, folder, steps):
    """A new picture for every prompt."""
    rows = []
    for index in range(steps * workload.prompts):
        colours = np.random.default_rng(index).integers(0, 256, (12, 16, 3), dtype=np.uint8)
        picture = Image.fromarray(colours).resize(workload.picture_size(index), Image.Resampling.BICUBIC)
        picture.save(folder / f"{index}.jpg")
        turns = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": "-"}]
        rows.append(json.dumps({"image": f"{index}.jpg", "conversations": turns}))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    if workload.model != SMOLVLM:
        save_random_qwen(workload, folder / "model")


def random_qwen(shape):
    """The config and processor. With "3B" every matrix has its size in Qwen2.5-VL-3B; a token is still a byte."""
    from tests.support.tiny_models import qwen

    config, processor = qwen("qwen3_5" if shape == "qwen3_5" else "qwen2_5_vl")
    processor.image_processor.size["longest_edge"] = 1 << 21
    values = config.to_dict()
    values["text_config"] |= {"attention_dropout": 0.0, "initializer_range": 0.02}
    if shape == "qwen3_5":  # the widths of Qwen3.5-0.8B, with a third of its layers and a smaller vocabulary
        values["text_config"] |= {
            "vocab_size": 32768,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 8,
            "layer_types": [*["linear_attention"] * 3, "full_attention"] * 2,
            "num_attention_heads": 8,
            "head_dim": 256,
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
            **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 16),
        }
        values["text_config"]["rope_parameters"] |= {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
        values["vision_config"] |= {
            "depth": 4,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_heads": 12,
            "out_hidden_size": 1024,
        }
    if shape == "3B":
        values["text_config"] |= {
            "vocab_size": 151936,
            "hidden_size": 2048,
            "intermediate_size": 11008,
            "num_hidden_layers": 36,
            "layer_types": None,
            "num_attention_heads": 16,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
        }
        values["vision_config"] |= {
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": 2048,
            "window_size": 112,
            "fullatt_block_indexes": [7, 15, 23, 31],
        }
    return type(config).from_dict(values), processor


def save_random_qwen(workload, folder):
    import torch
    from transformers import AutoModelForImageTextToText

    config, processor = random_qwen(workload.model)
    torch.manual_seed(0)
    with torch.device("cuda" if workload.on_gpu else "cpu"):
        AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
