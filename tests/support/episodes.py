"""Episodes on tiny models, and their log-probs the obvious way."""

import contextlib
import io
import re

import torch
from PIL import Image
from vlm_grpo.config.components import DataConfig, EnvironmentConfig, RewardConfig
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.rollout.worker import LocalRolloutWorker, RolloutTask

from tests.support.running import ROOT

GAMES = ROOT / "tests/envs/games.py"


def reward_sources(settings):
    return contextlib.closing(RewardSources(RewardConfig.of(settings), EnvironmentConfig.of(settings)))


def play(parts, sampler=None, rewards=None, rows=(0, 1), **task):
    """`parts` is a Parts with an `env`."""
    with contextlib.ExitStack() as stack:
        dataset = stack.enter_context(contextlib.closing(open_training_rows(DataConfig.of(parts.settings))))
        rewards = rewards or stack.enter_context(reward_sources(parts.settings))
        tasks = [RolloutTask(row, parts.settings.num_generations, (0, 0, row), **task) for row in rows]
        worker = LocalRolloutWorker(dataset, parts.encoder, sampler or parts.sampler, rewards)
        return worker.rollout(tasks, 0, 0, Stopwatch())


def images_of(messages):
    sources = [part.source for message in messages for part in message.parts if not isinstance(part, str)]
    return [Image.open(io.BytesIO(one) if isinstance(one, bytes) else one).convert("RGB") for one in sources]


def whole_sequence_logits(model, processor, token_ids, images):
    """One forward pass of an unmodified model, which works out the positions itself."""
    inputs = {}
    if images:
        chat = [{"role": "user", "content": [{"type": "image"}] * len(images)}]
        text = processor.apply_chat_template(chat, tokenize=False)
        inputs = dict(processor(text=[text], images=[list(images)], return_tensors="pt"))
    ids = torch.tensor([token_ids])
    for name in [name for name in inputs if re.search("token_type_ids$", name)]:
        inputs[name] = (ids == model.config.image_token_id).long()
    logits = model(**inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits[0]
    for name in ("image_token_id", "video_token_id", "audio_token_id"):
        if getattr(model.config, name, None) is not None:
            logits[:, getattr(model.config, name)] = -torch.inf
    return logits


def whole_sequence_logprobs(model, processor, group, completion, early_ends=(0, ())):
    """Of the completion's tokens, with zeros for its observations."""
    messages = [*group.prompt.example.messages, *(m for seen in completion.observations for m in seen.messages)]
    ids = group.prompt.token_ids.tolist() + completion.token_ids
    logits = whole_sequence_logits(model, processor, ids, images_of(messages))[len(group.prompt) - 1 : -1]
    place = 0
    for index, sampled in enumerate(completion.loss_mask):
        if sampled and place < early_ends[0]:
            logits[index, list(early_ends[1])] = -torch.inf
        place = place + 1 if sampled else 0
    logprobs = logits.log_softmax(-1).gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
    return torch.where(torch.tensor(completion.loss_mask), logprobs, 0.0)
