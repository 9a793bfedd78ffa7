"""The groups of a cold start. Each holds one reply, which comes from the row and not from the sampler."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.group import Completion, Group
from vlm_grpo.rollout.worker import RolloutTask
from vlm_grpo.training.preflight.given_replies import GivenReplies


@dataclass(frozen=True)
class GivenReplyWorker:
    rows: Dataset
    encoder: Encoder
    replies: GivenReplies

    def rollout(
        self, tasks: Sequence[RolloutTask], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        with clock.phase("data"):
            return [self.group(task.row, policy_version) for task in tasks]

    def group(self, row: int, version: int) -> Group:
        prompt = self.encoder.encode(self.rows[row])
        tokens = self.replies.tokens(prompt.example, prompt.first_image_sizes[0])
        text = self.encoder.reply_text(tokens)
        reply = Completion(tokens, [True] * len(tokens), [0.0] * len(tokens), True, version, text, advantage=1.0)
        return Group(prompt, [reply], row)
