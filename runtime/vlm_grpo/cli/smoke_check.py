"""A smoke test of the Python API on the CPU, with a tiny random model that needs no download."""

import json
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from vlm_grpo import easyr1
from vlm_grpo.api import train

_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}"
)


def _data_proto() -> bool:
    mask = (torch.arange(8) < torch.tensor([8, 2, 5, 3])[:, None]).long()
    data = easyr1.DataProto.from_dict({"attention_mask": mask, "row": torch.arange(4)})
    batches, indices = easyr1.prepare_dynamic_batch(easyr1.DataProto.concat(data.chunk(2)), 10)
    rows = easyr1.restore_dynamic_batch(torch.cat([batch.batch["row"] for batch in batches]), indices)
    return len(batches) > 1 and rows.tolist() == [0, 1, 2, 3]


def _advantages() -> bool:
    advantages, _ = easyr1.compute_advantage_return(
        "grpo", token_level_rewards=torch.tensor([[1.0], [0.0]]), response_mask=torch.ones(2, 1), index=np.zeros(2)
    )
    return torch.allclose(advantages, torch.tensor([[1.0], [-1.0]]) / math.sqrt(2), atol=1e-4)


def _policy_loss() -> bool:
    """On-policy, the loss is 0 but its gradient is not."""
    log_probs = torch.full((2, 1), -1.0, requires_grad=True)
    loss, _ = easyr1.compute_policy_loss(
        old_log_probs=log_probs.detach(),
        log_probs=log_probs,
        advantages=torch.tensor([[1.0], [-1.0]]),
        response_mask=torch.ones(2, 1),
        clip_ratio_low=0.2,
        clip_ratio_high=0.2,
        clip_ratio_dual=3.0,
        tau_positive=1.0,
        tau_negative=1.05,
        loss_type="default",
        loss_avg_mode="token",
    )
    (gradient,) = torch.autograd.grad(loss, log_probs)
    return abs(loss.item()) < 1e-6 and torch.allclose(gradient, torch.tensor([[-0.5], [0.5]]))


def _training() -> bool:
    def high_tokens(completion_ids: Sequence[Sequence[int]], **_: object) -> list[float]:
        return [sum(ids) / 100 for ids in completion_ids]

    with tempfile.TemporaryDirectory() as folder:
        start, run = Path(folder, "model"), Path(folder, "run")
        _save_random_model(start)
        train(
            model_name_or_path=start,
            output_dir=run,
            rows=[{"problem": "colour", "image": Image.new("RGB", (32, 32), "red"), "answer": "red"}],
            reward_funcs=[high_tokens],
            prompts_per_step=1,
            max_completion_length=4,
            learning_rate=1e-3,
            max_steps=1,
            use_cpu=True,
        )
        before, after = (load_file(model / "model.safetensors") for model in (start, run))
        moved = any(not torch.equal(before[name], after[name]) for name in before)
        return moved and json.loads((run / "metrics.jsonl").read_text())["grad_norm"] > 0


def _save_random_model(folder: Path) -> None:
    letters = Tokenizer(models.BPE({chr(code): code - 32 for code in range(32, 127)}, []))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>", pad_token="<end>")
    tokenizer.add_tokens(["<global-img>"], special_tokens=True)
    image_processor = hf.Idefics3ImageProcessor(do_image_splitting=False, max_image_size={"longest_edge": 32})
    hf.Idefics3Processor(image_processor, tokenizer, image_seq_len=1, chat_template=_TEMPLATE).save_pretrained(
        folder
    )
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Idefics3Config(
        text_config={**size, "model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config={**size, "image_size": 32, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


CHECKS: dict[str, Callable[[], bool]] = {
    "DataProto and dynamic batches keep their rows": _data_proto,
    "GRPO's advantages have their known values": _advantages,
    "The policy loss has its known gradient": _policy_loss,
    "A training step on a picture moves the weights": _training,
}
