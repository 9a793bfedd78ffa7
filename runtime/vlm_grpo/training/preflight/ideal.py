"""Each row's ideal reply must earn full marks when it is stopped, decoded and graded like a sampled reply.

No torch.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, RunError, excerpt
from vlm_grpo.data.boxes import Box, View, boxes_in, detections_in, write_box
from vlm_grpo.data.points import centre_of, write_point
from vlm_grpo.rewards.catalog import GRADERS, METHODS, TAGGED, WITHOUT_FULL_MARKS, Grader, metric_name, plugin_name
from vlm_grpo.rewards.image_view import image_view_of
from vlm_grpo.rewards.reply import Grade
from vlm_grpo.rewards.scorer import Attempt, Scorer
from vlm_grpo.training.preflight.label_parts import REPLY_SHAPES, possible_answers
from vlm_grpo.training.preflight.scan import RowCheck
from vlm_grpo.training.preflight.tally import Row

if TYPE_CHECKING:
    from vlm_grpo.models.encoding import Encoder

_FULL_MARKS = 0.99  # below 1, because coordinates are rounded when they are written as text
_PROBED_ROWS = 16  # for reward files and judges, which may be slow or cost money
_END_TOKEN_FIX = "If replies stop too early, remove that token from eos_token_id in the model's config files."


class IdealCheck(RowCheck):
    def __init__(self, scorer: Scorer, settings: Settings, encoder: Encoder | None) -> None:
        self._scorer, self._settings, self._encoder = scorer, settings, encoder

    def check_chunk(self, rows: Sequence[Row]) -> None:
        rows = [row for row in rows if not row.example.env]  # the ideal replies of an episode are unknown
        attempts = [self.attempt(row, self._ideal_text(row)) for row in rows]
        for row, attempt in zip(rows, attempts, strict=True):
            self.tally.add("probed", row=row, keep=_PROBED_ROWS)
            if len(attempt.token_ids) > self._settings.max_completion_length and self._scorer.builtin_rewards:
                self.tally.add("too long", row=row)
                self.tally.add("length", len(attempt.token_ids))
        for reward in self._scorer.builtin_rewards:
            graded = [
                (row, name, attempt)
                for row, attempt in zip(rows, attempts, strict=True)
                if (name := self._scorer.grader_name(reward, row.example)) not in (*WITHOUT_FULL_MARKS, "llm")
            ]
            results = self._scorer.results(reward, [attempt for _, _, attempt in graded])
            for (row, name, attempt), result in zip(graded, results, strict=True):
                if row.usable and not (isinstance(result, Grade) and result.accuracy >= _FULL_MARKS):
                    earned = f"{result.accuracy:.2f}" if isinstance(result, Grade) else f"nothing ({result})"
                    message = f"The ideal reply {excerpt(attempt.text, 120)} earns {earned} from {name}."
                    fix = (
                        "Correct the label, or choose rewards that suit the label and do not conflict with each "
                        "other."
                    )
                    if self._encoder and set(attempt.token_ids[-1:]) & set(self._encoder.end_ids):
                        message += " Its last token is one of the model's end tokens."
                        fix += f" {_END_TOKEN_FIX}"
                    row.findings += row.example.origin.error("reward-unreachable", message, fix).findings

    def conclusions(self) -> list[Finding]:
        findings, limit = [], self._settings.max_completion_length
        if count := self.tally.count("too long"):
            message = f"The ideal reply of {count:,} rows is longer than max_completion_length {limit}."
            longest = max(self.tally.counts("length"))
            fix = f"Raise --max_completion_length to at least {longest}, and leave room for the reasoning."
            findings.append(self.tally.example("too long").origin.warning("answer-too-long", message, fix))
        for token in list(self.tally.counts("ends early"))[:1] if self._scorer.builtin_rewards else ():
            message = f"The ideal reply contains {excerpt(token)}, which ends a reply."
            origin = self.tally.example("ends early", token).origin
            findings.append(origin.warning("reward-unreachable", message, _END_TOKEN_FIX))
        return findings

    def probe_outside_rewards(self) -> list[Finding]:
        """Try reward files and the judge on a few rows.

        Their maximum score is unknown, so the test is that a right answer scores above a wrong one.
        """
        findings = []
        for reward in self._settings.reward_funcs:
            is_file = plugin_name(reward)
            rows = [
                row
                for row in self.tally.rows("probed")
                if is_file or self._scorer.grader_name(reward, row.example) == "llm"
            ]
            try:
                if rows and not self._prefers_right_answers(reward, rows):
                    message = f"The reward {metric_name(reward)} scores no right answer above a wrong one."
                    fix = "If the reward expects a special reply format, test such a reply with `vlm-grpo score`."
                    findings.append(
                        Finding("warning", "reward-flat", message, fix, str(is_file.path) if is_file else None)
                    )
            except RunError as error:
                findings += error.findings
        return findings

    def _prefers_right_answers(self, reward: str, rows: list[Row]) -> bool:
        def scores(texts: list[str]) -> list[float]:
            results = self._scorer.results(reward, [self.attempt(*pair) for pair in zip(rows, texts, strict=True)])
            return [result.score if isinstance(result, Grade) else 0.0 for result in results]

        wrong = scores(["I cannot tell."] * len(rows))
        tries = (
            scores([shape.format(self._with_markers(answer)) for answer in answers])
            for answers in possible_answers([row.example for row in rows])
            for shape in REPLY_SHAPES
        )
        return any(a > b for right in tries for a, b in zip(right, wrong, strict=True))

    def answer(self, row: Row, is_rounded: bool = False) -> str:
        """The row's label as the model should write it. Rounded coordinates are as short as a model's own."""
        names, main = self._scorer.graders_of(row.example), self._method(row)
        answer = row.example.answer
        if main.boxes == "point" and "rec_format" not in names:  # rec_format needs a box
            view = self._view(row)
            centre = view.convert_point(centre_of(boxes_in(answer)[0]), view.label_frame, view.reply_frame)
            answer = write_point(_rounded(centre, view) if is_rounded else centre, self._scorer.box_syntax)
        elif main.boxes or ("rec_format" in names and boxes_in(answer)):
            answer = self._in_reply_frame(answer, main.boxes == "many", self._view(row), is_rounded)
        elif "gsm8k" in names:
            answer = answer.rpartition("####")[2].strip()
        return self._with_markers(answer)

    def _method(self, row: Row) -> Grader:
        names = self._scorer.graders_of(row.example)
        return next((GRADERS[name] for name in names if name in METHODS), GRADERS["default"])

    def _ideal_text(self, row: Row) -> str:
        names, main, answer = self._scorer.graders_of(row.example), self._method(row), self.answer(row)
        in_tags = bool({"format", "graded_format", "rec_format"} & set(names))
        if main.ideal == TAGGED and "r1v" not in names and not in_tags and not self._asks_for_tags(row):
            return answer
        text = main.ideal.format(answer)
        return TAGGED.format(text.removeprefix("<think>a</think> ")) if in_tags and main.ideal != TAGGED else text

    def _with_markers(self, answer: str) -> str:
        """Wrap the answer in the model family's answer markers, if the family has any."""
        markers = self._encoder.family.answer_markers if self._encoder else ()
        return answer.join(markers) if markers and markers[0] not in answer else answer

    def _asks_for_tags(self, row: Row) -> bool:
        return any("<answer>" in message.text for message in row.example.messages)

    def _in_reply_frame(self, answer: str, many: bool, view: View, is_rounded: bool) -> str:
        def converted(box: Box) -> Box:
            box = view.convert(box, view.label_frame, view.reply_frame)
            return _rounded(box, view) if is_rounded else box

        if not many:
            return write_box(converted(boxes_in(answer)[0]), self._scorer.box_syntax)
        digits = 5 if view.reply_frame == "unit" else 2
        items = [
            {
                "bbox_2d": [_short(v, digits) for v in converted(one.box)],
                "label": one.label,
            }
            for one in detections_in(answer) or ()
            if one.box
        ]
        return f"```json\n{json.dumps(items, ensure_ascii=False)}\n```" if items else "None"

    def _view(self, row: Row) -> View:
        if not row.sizes:
            return self._scorer.view(None)
        return self._scorer.view(
            row.sizes[0], self._encoder.image_cost(row.sizes[0]).resized if self._encoder else None
        )

    def attempt(self, row: Row, text: str) -> Attempt:
        """The reply as the rewards would get it from the sampler."""
        view = self._view(row)
        columns: dict[str, Any] = {"image_view": image_view_of(view) if row.sizes else None}
        attempt = Attempt(row.example, text, view=view, model_columns=columns)
        if not self._encoder:
            # Without the model, reward files get the grid that Qwen's 14-pixel patches would produce.
            guess = (
                {"image_grid_thw": [1, *(max(1, side // 14) for side in row.sizes[0][::-1])]} if row.sizes else {}
            )
            return replace(attempt, model_columns=columns | guess)
        if self._encoder.prefill and not text.startswith("<think>"):
            text = f"<think>a</think>{text}"
        tokens = self._sampled(row, text, self._encoder)
        grid = self._encoder.image_cost(row.sizes[0]).grid if row.sizes else None
        columns |= {"image_grid_thw": grid} if grid else {}
        return replace(attempt, text=self._encoder.reply_text(tokens), token_ids=tokens, model_columns=columns)

    def _sampled(self, row: Row, text: str, encoder: Encoder) -> list[int]:
        tokens = encoder.replies.tokens(text)
        stopped = encoder.replies.stopped(tokens)
        if stopped == tokens or stopped[-1] in encoder.tokenizer.added_tokens_decoder:
            return stopped
        # The model may be able to spell the text with other tokens, so this only warns.
        self.tally.add("ends early", encoder.tokenizer.decode(stopped[-1:]), row=row)
        return tokens


def _rounded(coordinates: Sequence[float], view: View) -> Any:
    return tuple(round(value, 3 if view.reply_frame == "unit" else 0) for value in coordinates)


def _short(value: float, digits: int) -> float:
    rounded = round(value, digits)
    return int(rounded) if rounded == int(rounded) else rounded
