"""The batch and the memory of the built-in sampler.

`replies` follows generation/builtin/batch_size.py. A test in tests/benchmarks/test_traced.py keeps them equal.
"""

import math
from dataclasses import dataclass

import torch

from vlm_grpo.config.fields import CPU_SAMPLING_BATCH_SIZE
from vlm_grpo.config.schema import Settings
from vlm_grpo.generation.builtin.batch_size import MAX_EPISODES, MAX_ROWS
from vlm_grpo.generation.builtin.decode_cache import key_dtype
from vlm_grpo.generation.builtin.decoder import PREFILL_TOKENS
from vlm_grpo.training.memory.passes import (
    cache_per_token,
    rows_per_vision_pass,
    state_per_reply,
    tower_memory,
    working_memory,
)
from vlm_grpo.training.memory.shapes import ModelShape, RowShape
from vlm_grpo.training.memory.workload import Workload

_PROMPTS_PER_GROUP = 3  # a prompt stays in the cache until its last reply ends, while waiting groups join
_SHARE_OF_FREE_MEMORY, _LOGITS_COPIES = 0.6, 10
_PLAIN_PROMPT_TOKENS, _ASSUMED_TURNS = 16384, 4


@dataclass(frozen=True)
class SamplerMemory:
    model: ModelShape
    row: RowShape
    work: Workload
    settings: Settings
    width: int
    device: torch.device

    def replies(self, free: float | None) -> int:
        """How many replies are decoded together. `free` is the accelerator's free bytes, or None on the CPU."""
        work, settings = self.work, self.settings
        rows = settings.sampling_batch_size or (CPU_SAMPLING_BATCH_SIZE if free is None else self._fitting(free))
        if not work.shares_prompt:
            is_alone = self.row.is_episode or not settings.share_prompt
            rows = 0 if is_alone else min(rows, _PLAIN_PROMPT_TOKENS // work.prompt)
        return min(max(rows, work.group), work.replies)

    def memory(self, replies: int) -> float:
        model, work, groups = self.model, self.work, max(1, replies // self.work.group)
        if work.shares_prompt:
            cached = min(work.prompts, groups * (1 if self.row.is_episode else _PROMPTS_PER_GROUP))
            read_together = max(1, min(groups, PREFILL_TOKENS // work.prompt))
        else:
            cached = read_together = replies
        rows = rows_per_vision_pass(self.row, read_together, self.device) if work.shares_media else replies
        tower = tower_memory(model, self.row, rows, self.settings, self.width)
        prefill = read_together * work.prompt * max(working_memory(layer, self.width) for layer in model.layers)
        own = replies * (work.reply * self._cache_per_token + state_per_reply(model))
        # A step's temporary tensors are counted twice, because the CUDA graph keeps a pool of its own.
        step = 2 * replies * max(self._scores * (work.prompt + work.reply), model.vocabulary * (12 + self.width))
        # Waiting groups are prefilled while the other replies are still in the cache.
        is_refilled = work.shares_prompt and replies < work.replies
        passes = own + max(tower, prefill, step) if is_refilled else max(tower, prefill, own + step)
        return cached * work.prompt * self._cache_per_token + passes

    def _fitting(self, free: float) -> int:
        work, reply = self.work, self.settings.max_completion_length
        if self.row.is_episode:
            limits = (self.settings.max_episode_length, self.settings.pack_max_length, self.model.context)
            reply = 2 * int(min(_ASSUMED_TURNS * (work.prompt + reply), *filter(None, limits)))
        tokens = reply + work.prompt * (min(1.0, _PROMPTS_PER_GROUP / work.group) if work.shares_prompt else 1.0)
        per_reply = tokens * (self._cache_per_token + self._scores) + state_per_reply(self.model)
        per_reply += _LOGITS_COPIES * 4 * self.model.vocabulary
        most = MAX_EPISODES if self.row.is_episode else MAX_ROWS
        return min(most, 2 ** int(math.log2(max(1.0, _SHARE_OF_FREE_MEMORY * free / per_reply))))

    @property
    def _cache_per_token(self) -> float:
        dtype = torch.bfloat16 if self.width == 2 else torch.float32
        return cache_per_token(self.model, key_dtype(dtype, self.device).itemsize, self.width)

    @property
    def _scores(self) -> int:
        """One layer's attention scores and weights, per cached token."""
        return 3 * 4 * max((layer.heads for layer in self.model.layers if not layer.state), default=0)
