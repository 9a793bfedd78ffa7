"""The reply that a cold start trains on for each row, and the check of those replies."""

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
from vlm_grpo.training.preflight.scan import RowCheck
from vlm_grpo.training.preflight.tally import Row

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

    def check_chunk(self, rows: Sequence[Row]) -> None:
        self._attempts: list[tuple[Row, Attempt]] = []
        scorer, skipped = self._replies.scorer, (*WITHOUT_FULL_MARKS, "llm")
        super().check_chunk(rows)
        for reward in scorer.builtin_rewards:
            graded = [
                pair for pair in self._attempts if scorer.grader_name(reward, pair[0].example) not in skipped
            ]
            results = scorer.results(reward, [attempt for _, attempt in graded])
            for (row, _), result in zip(graded, results, strict=True):
                if not (isinstance(result, Grade) and result.accuracy > _PASSING_SCORE):
                    self.tally.add("unearned", reward, row=row)

    def check(self, row: Row) -> None:
        self._attempts.append((row, self._attempt(row)))

    def _attempt(self, row: Row) -> Attempt:
        replies, size = self._replies, row.sizes[0] if row.sizes else None
        tokens = replies.tokens(row.example, size)
        view = replies.scorer.view(size, replies.encoder.image_cost(size).resized if size else None)
        return Attempt(row.example, replies.encoder.reply_text(tokens), tokens, view)

    def conclusions(self) -> list[Finding]:
        fix = (
            "Write the replies as the rewards expect them, with boxes in the model's frame. --reply_template "
            "converts boxes for you."
        )
        findings = []
        for reward, count in self.tally.counts("unearned").items():
            first = self._attempt(self.tally.rows("unearned", reward)[0])
            shown = excerpt(first.text, 120)
            message = f"{count:,} replies to train on do not earn the reward {reward}, such as {shown}."
            findings.append(first.example.origin.warning("reward-mismatch", message, fix))
        return findings
