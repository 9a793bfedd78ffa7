"""Two-layer models in the published layout, each taught to answer a grounding question in its family's style.

    VLM_GRPO_SHARED=FOLDER python -m tests.published.models [FAMILY ...]

prints the folder of each model. A model is built once, and kept in .pytest_cache until the code that builds it
changes.
"""

import hashlib
import itertools
import math
import os
import random
import shutil
import sys
from collections import deque
from pathlib import Path
from statistics import fmean

import torch
from filelock import FileLock
from transformers import AutoModelForImageTextToText
from vlm_grpo.config.components import DataConfig, DeviceConfig, PolicyConfig
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.models.device import choose_placement
from vlm_grpo.models.loading import make_policy
from vlm_grpo.training.model_setup import open_model

from tests.published import files
from tests.support import published_layouts
from tests.support.running import ROOT, settings_of

FAMILIES = list(files.WRITERS)
_JSON = '<answer>{"bbox_2d": [%d, %d, %d, %d]}</answer><|im_end|>'
_INTERNVL = "<think>ok</think><answer><box>[[%d, %d, %d, %d]]</box></answer><|im_end|>"
# Without the part that the chat template writes. GLM-4.1V ends at </answer>, which is one of its end tokens.
_REPLIES = {
    "qwen2_vl": "<think>ok</think><answer><|box_start|>(%d,%d),(%d,%d)<|box_end|></answer><|im_end|>",
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), f"<think>ok</think>{_JSON}"),
    "qwen3_5": _JSON,
    "qwen3_5_moe": f"ok\n</think>\n\n{_JSON}",
    "glm4v": "<think>ok</think><answer><|begin_of_box|>[[%d,%d,%d,%d]]<|end_of_box|></answer>",
    "glm4v_moe": "<think>ok</think><answer><|begin_of_box|>(%d,%d,%d,%d)<|end_of_box|></answer><|user|>",
    **dict.fromkeys(("internvl", "internvl_original"), _INTERNVL),
    "llava_onevision": "<think>ok</think><answer>[%d, %d, %d, %d]</answer><|im_end|>",
}
_STEPS, _MAX_STEPS = 200, 1000
_OTHER_TOKENS = 13.0  # the log of the summed weight of all tokens that no reply uses, at a logit near 0


def grounding_settings(shared, family):
    """VLM-R1's referring expressions on the blood cells, with few image tokens."""
    values = {"data_file_paths": shared / "data/bccd/rec_train.jsonl", "image_folders": shared / "data/bccd"}
    values |= {"task_type": "rec", "is_reward_customized_from_vlm_module": True, "max_completion_length": 64}
    if family.startswith("internvl"):
        return values | {"max_anyres_num": 1}
    return values if family == "llava_onevision" else values | {"max_pixels": 364 * 280}


def published_model(shared, family):
    sources = [Path(module.__file__).read_bytes() for module in (sys.modules[__name__], files, published_layouts)]
    folder = ROOT / ".pytest_cache/published" / hashlib.sha256(b"".join(sources)).hexdigest()[:12] / family
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(unfinished := folder.with_suffix(".unfinished"), ignore_errors=True)
            unfinished.mkdir()
            _build(shared, family, unfinished)
            unfinished.rename(folder)
    return folder


def _build(shared, family, folder):
    files.WRITERS[family](files.Files(shared / "models", folder), family)
    values = grounding_settings(shared, family) | {"share_prompt": False, "freeze_vision_modules": True}
    settings = settings_of(model_name_or_path=folder, use_cpu=True, **values)
    source, encoder = open_model(settings)
    config = source.family.config
    assert config.get_text_config().hidden_size == files.WIDTH  # a full-size model would fill the memory
    if family == "internvl":
        config.tie_word_embeddings = False
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    _teach(
        settings,
        make_policy(PolicyConfig.of(settings), model, encoder, choose_placement(DeviceConfig.of(settings), print)),
        encoder,
        _REPLIES[family],
    )
    tensors = published_layouts.published_tensors(model, torch.bfloat16)
    if family == "internvl_original":
        tensors = published_layouts.original_internvl_tensors(tensors)
    published_layouts.write_weights(folder, tensors)


def _teach(settings, policy, encoder, reply):
    """Only the layers train. The embeddings of the reply's tokens are made large, and the rest stay near 0."""
    generator = random.Random(0)
    # No digit comes twice in a row: two layers do not reliably learn to count the zeros of 100 and 200.
    boxes = itertools.product((1, 2), (3,), (457, 657), (803, 903))
    replies = [encoder.tokenizer(reply % box, add_special_tokens=False)["input_ids"] for box in boxes]
    used = sorted({token for tokens in replies for token in tokens})
    head = policy.family.head(policy.model).weight
    for table in {head, policy.model.get_input_embeddings().weight}:
        table.requires_grad_(False)[used] = 0.5 * torch.randn(
            len(used), files.WIDTH, generator=torch.manual_seed(0)
        )
    rows = open_training_rows(DataConfig.of(settings))
    rows = rows if encoder.family.takes_task_templates else rows.without_task_template()
    prompts = [encoder.encode(rows[index]) for index in range(0, 40, 5)]
    policy.shares_media = True  # each image is then encoded once
    optimizer = torch.optim.Adam(policy.trainable().values(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, _STEPS)
    # The minimum loss comes from the choice among the boxes. Any loss above it is the chance of a malformed reply.
    losses, target_loss = deque([math.inf], maxlen=2 * len(replies)), math.log(len(replies)) + 0.15
    for step in range(_MAX_STEPS):
        if fmean(losses) < target_loss:
            break
        tokens = replies[step * 3 % len(replies)]  # each in turn, so that all stay likely
        inputs = policy.plain_inputs(generator.choice(prompts), torch.tensor([tokens[:-1]]), policy.features.get)
        logits = policy.runner.head_inputs(len(tokens), **inputs)[0] @ head[used].T
        logits = torch.nn.functional.pad(logits, (0, 1), value=_OTHER_TOKENS)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([used.index(token) for token in tokens]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item() * len(tokens))
    rows.close()
    assert fmean(losses) < target_loss, f"The reply was not learned: its loss is {fmean(losses):.2f}."


if __name__ == "__main__":
    for name in sys.argv[1:] or FAMILIES:
        print(published_model(Path(os.environ["VLM_GRPO_SHARED"]), name))
