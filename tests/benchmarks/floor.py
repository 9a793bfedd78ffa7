"""The least time of a step: its products at the machine's rate, and decoding's reads of the weights."""

import time
from collections import Counter
from statistics import fmean, median

import torch
from transformers import AutoConfig, AutoProcessor
from vlm_grpo.models.families.registry import family_for

from tests.benchmarks.workloads import QUESTION


def count(workload, folder, steps=1):
    """Operations and bytes of the mean step, when no pass is repeated to save memory."""
    from PIL import Image

    path = workload.model_path(folder)
    config, processor = (
        AutoConfig.from_pretrained(path),
        AutoProcessor.from_pretrained(path, **workload.processor_kwargs),
    )
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    rendered = processor.apply_chat_template(chat, add_generation_prompt=True)
    sizes = [workload.picture_size(index) for index in range(steps * workload.prompts)]
    ids = {
        size: processor(text=[rendered], images=[[Image.new("RGB", size)]])["input_ids"][0] for size in set(sizes)
    }
    prompts = [list(map(int, ids[size])) for size in sizes]
    matrices, parameters = _sizes(config)
    operations = sum(_operations(workload, config, matrices, prompt) for prompt in prompts) / steps
    weight_bytes = (
        (workload.tokens - 1) * (matrices["language"] + matrices["head"]) * (2 if workload.on_gpu else 4)
    )
    return {
        "prompt_tokens": fmean(map(len, prompts)),
        "prompt_lengths": len(set(map(len, prompts))),
        "parameters": parameters,
        "operations": operations,
        "bytes": weight_bytes,
    }


def _operations(workload, config, matrices, ids):
    """Of one prompt and its group."""
    prompt, image_tokens = len(ids), ids.count(config.image_token_id)
    text, vision, group, tail = config.text_config, config.vision_config, workload.group, workload.tokens - 1
    pairs = prompt * (prompt + 1) / 2 + group * (tail * prompt + tail * (tail + 1) / 2)
    # The recurrence of a linear-attention layer is not counted.
    attention_layers = text.num_hidden_layers - (getattr(text, "layer_types", None) or []).count(
        "linear_attention"
    )
    head_width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    language = (
        2 * matrices["language"] * (prompt + group * tail)
        + 2 * matrices["head"] * (1 + group * tail)
        + 4 * attention_layers * text.num_attention_heads * head_width * pairs
    )
    if hasattr(vision, "window_size"):
        patches, full = image_tokens * vision.spatial_merge_size**2, len(vision.fullatt_block_indexes)
        seen = full * patches + (vision.depth - full) * (vision.window_size // vision.patch_size) ** 2
    elif hasattr(vision, "spatial_merge_size"):
        patches = image_tokens * vision.spatial_merge_size**2
        seen = vision.depth * patches
    else:
        patches = image_tokens * config.scale_factor**2
        seen = vision.num_hidden_layers * patches
    image = 2 * (matrices["tower"] * patches + matrices["projector"] * image_tokens)
    image += 4 * vision.hidden_size * patches * seen
    # Language: sampling, the reference, and the update's forward and backward (2). Trained vision: all but one.
    # With LoRA, the backward pass computes no gradients for the weights. The adapters are not counted.
    return (4 if workload.lora else 5) * language + (1 if workload.frozen else 4) * image


def _sizes(config):
    family, matrices = family_for(config), Counter()
    with torch.device("meta"):
        model = family.auto_class.from_config(config)
    for name, module in model.named_modules():
        if isinstance(module, (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)):
            matrices["head" if module is family.head(model) else family.part_of(name)] += module.weight.numel()
    return matrices, model.num_parameters()


def rates(model):
    """Operations a second in a large square product, and bytes a second in a sum over the largest weights."""
    is_cuda = model.device.type == "cuda"
    side = 8192 if is_cuda else 2048
    left, right, product = torch.randn(3, side, side, device=model.device, dtype=model.dtype)
    largest = sorted((weight.detach() for weight in model.parameters()), key=torch.numel)[-2:]

    def seconds(work):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            work()
            if is_cuda:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return median(times)

    return {
        "operations": 2 * side**3 / seconds(lambda: torch.mm(left, right, out=product)),
        "bytes": sum(weight.nbytes for weight in largest) / seconds(lambda: [weight.sum() for weight in largest]),
    }
