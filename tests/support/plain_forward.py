"""GRPO written the obvious way, on an unmodified transformers model, one completion at a time."""

import torch
import transformers as hf
from PIL import Image


def load_unmodified(folder):
    return hf.AutoModelForImageTextToText.from_pretrained(folder).eval()


def plain_logprobs(model, processor, example, token_ids, temperature=1.0, early_ends=(0, ())):
    text = processor.apply_chat_template(example.chat(), add_generation_prompt=True, tokenize=False)
    images = [Image.open(media.source).convert("RGB") for media in example.media]
    inputs = dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))
    reply = torch.tensor([token_ids])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], dim=1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(reply)], dim=1)
    logits = model(**inputs).logits[0, -len(token_ids) - 1 : -1] / temperature
    for name in ("image_token_id", "video_token_id", "audio_token_id"):
        if getattr(model.config, name, None) is not None:
            logits[:, getattr(model.config, name)] = -torch.inf
    min_length, end_ids = early_ends
    logits[:min_length, list(end_ids)] = -torch.inf
    return logits.log_softmax(-1).gather(1, reply.T)[:, 0]


def plain_loss(model, reference, processor, groups, beta, temperature=1.0):
    losses = []
    for group in groups:
        for completion in group.completions:
            arguments = (processor, group.prompt.example, completion.token_ids, temperature)
            logprobs = plain_logprobs(model, *arguments)
            with torch.no_grad():
                reference_logprobs = plain_logprobs(reference, *arguments)
            ratio = (logprobs - logprobs.detach()).exp()
            surrogate = torch.min(ratio * completion.advantage, ratio.clamp(0.8, 1.2) * completion.advantage)
            d = reference_logprobs - logprobs
            losses.append((-surrogate + beta * (d.exp() - d - 1)).mean())
    return torch.stack(losses).mean()
