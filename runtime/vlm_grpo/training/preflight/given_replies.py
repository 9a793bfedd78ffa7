"""The reply that a cold start trains on for each row, and the check of those replies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.warm_start_settings import ANSWER
from vlm_grpo.core.findings import Finding, excerpt
from vlm_grpo.data.example import Example
from vlm_grpo.models.encoding import Encoder, Size
from vlm_grpo.rewards.catalog import WITHOUT_FULL_MARKS
from vlm_grpo.rewards.reply import Grade
from vlm_grpo.rewards.scorer import Attempt, Scorer
from vlm_grpo.training.preflight.ideal import IdealCheck
from vlm_grpo.training.preflight.scan import Row, RowCheck

_PASSING_SCORE = 0.5


@dataclass(frozen=True)
class GivenReplies:
    settings: Settings
    scorer: Scorer
    encoder: Encoder

    def tokens(self, example: Example, size: Size | None) -> list[int]:
        """The tokens that the model should sample, with the end token. `size` is that of the first image."""
        origin, limit = example.origin, self.settings.max_completion_length
        tokens = self.encoder.reply_tokens(self._text(example, size))
        forbidden = {*self.encoder.end_ids, *self.encoder.family.placeholder_ids()}
        if found := [token for token in tokens[:-1] if token in forbidden]:
            token = self.encoder.tokenizer.convert_ids_to_tokens(found[0])
            message = f"The reply contains {excerpt(token)}, which ends a reply or stands for an image."
            raise origin.error("placeholder-in-text", message, "Remove it from the reply.")
        if len(tokens) > limit:
            message = f"The reply has {len(tokens)} tokens, and max_completion_length is {limit}."
            raise origin.error("answer-too-long", message, "Raise --max_completion_length.")
        return tokens

    def _text(self, example: Example, size: Size | None) -> str:
        if example.env:
            message = "The row starts an episode, and a cold start trains only on single replies."
            raise example.origin.error(
                "setting-unsupported", message, "Pass --env none, and give each row a reply."
            )
        if template := self.settings.reply_template:
            ideal = IdealCheck(self.scorer, self.settings, self.encoder)
            return template.replace(ANSWER, ideal.answer(Row(0, example, [size] if size else []), is_rounded=True))
        if not (example.reply or "").strip():
            fix = f"Add a final assistant turn, or pass a --reply_template such as '<answer>{ANSWER}</answer>'."
            raise example.origin.error("bad-row", "The row has no reply to train on.", fix)
        return str(example.reply)


class GivenReplyCheck(RowCheck):
    """Also warns if the replies do not earn the run's rewards, because RL would then undo the cold start."""

    def __init__(self, replies: GivenReplies) -> None:
        self._replies = replies
        self._attempts: list[Attempt] = []
        self._unearned: Counter[str] = Counter()
        self._first: dict[str, Attempt] = {}

    def check(self, row: Row) -> None:
        replies, size = self._replies, row.sizes[0] if row.sizes else None
        tokens = replies.tokens(row.example, size)
        view = replies.scorer.view(size, replies.encoder.image_cost(size).resized if size else None)
        self._attempts.append(Attempt(row.example, replies.encoder.reply_text(tokens), tokens, view))

    def check_chunk(self, rows: Sequence[Row]) -> None:
        self._attempts, scorer = [], self._replies.scorer
        super().check_chunk(rows)
        for reward in scorer.builtin_rewards:
            skipped = (*WITHOUT_FULL_MARKS, "llm")
            attempts = [one for one in self._attempts if scorer.grader_name(reward, one.example) not in skipped]
            for attempt, result in zip(attempts, scorer.results(reward, attempts), strict=True):
                if not (isinstance(result, Grade) and result.accuracy > _PASSING_SCORE):
                    self._unearned[reward] += 1
                    self._first.setdefault(reward, attempt)

    def conclusions(self) -> list[Finding]:
        fix = (
            "Write the replies as the rewards expect them, with boxes in the model's frame. --reply_template "
            "converts boxes for you."
        )
        return [
            first.example.origin.warning(
                "reward-mismatch",
                f"{self._unearned[reward]:,} replies to train on do not earn the reward {reward}, such as "
                f"{excerpt(first.text, 120)}.",
                fix,
            )
            for reward, first in self._first.items()
        ]
