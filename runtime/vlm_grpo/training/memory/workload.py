"""How much one rank samples in a step, and how the learner divides that into passes."""

import math
from dataclasses import dataclass
from typing import Self

from vlm_grpo.config.schema import Settings
from vlm_grpo.training.memory.shapes import ModelShape, RowShape


@dataclass(frozen=True)
class Workload:
    """Every prompt is the longest one, and every reply reaches the length limit."""

    prompt: int  # tokens
    reply: int  # tokens; in an episode, all turns and observations
    group: int
    prompts: int  # per step
    shares_prompt: bool
    shares_media: bool
    # The largest micro-batch.
    batch_replies: int
    batch_prompts: int  # how many times it holds a prompt
    batch_tokens: int
    batches: int  # micro-batches per step
    team: int = 1  # with sequence parallelism, this many ranks divide each micro-batch of all their prompts

    @property
    def replies(self) -> int:
        return self.prompts * self.group

    @classmethod
    def of(cls, settings: Settings, model: ModelShape, row: RowShape, ranks: int) -> Self:
        prompt, reply, group = row.tokens, settings.max_completion_length, settings.num_generations
        if row.is_episode:  # an observation is assumed to be as long as the prompt
            limits = (settings.max_episode_length, settings.pack_max_length, model.context)
            longest = min(settings.effective_max_turns * (reply + prompt), *filter(None, limits))
            reply = max(1, int(longest) - prompt)
        prompts = math.ceil((settings.prompts_per_step or 1) / ranks)
        team = math.gcd(settings.sequence_parallel_size, ranks)
        of_team = math.ceil((settings.prompts_per_step or 1) * team / ranks)
        per_update = math.ceil(of_team / settings.updates_per_pass)
        shared = settings.share_prompt and not model.family.prompt_sharing_obstacle

        def prompts_and_tokens(replies: int) -> tuple[int, int]:
            copies = max(1, replies // group) if shared else replies
            return copies, copies * prompt + replies * reply

        limit = settings.pack_max_length or math.inf
        most = min(settings.per_device_train_batch_size or group, per_update * group if shared else group)
        sizes = [*range(1, min(most, group) + 1), *range(2 * group, most + 1, group)]
        replies = max((size for size in sizes if prompts_and_tokens(size)[1] <= limit), default=1)
        # Shorter replies can fill a pass up to pack_max_length.
        tokens = int(min(limit, prompts_and_tokens(sizes[-1])[1]))
        batches = math.ceil(of_team * math.ceil(group / replies) / max(1, replies // group))
        shares_media = settings.share_prompt and model.family.shares_media
        copies = prompts_and_tokens(replies)[0]
        return cls(prompt, reply, group, prompts, shared, shares_media, replies, copies, tokens, batches, team)
