"""Whether the rewards rank a right reply above a near miss, on a few labels of each kind. No torch."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import combinations
from typing import Any

from rapidfuzz.distance import Indel

from vlm_grpo.core.findings import Finding, RunError, excerpt
from vlm_grpo.data.boxes import boxes_in
from vlm_grpo.data.points import centre_of, write_point
from vlm_grpo.rewards.catalog import GRADERS, METHODS, metric_name, plugin_name
from vlm_grpo.rewards.extraction import HAN, clean, labelled_choice, listed_letters
from vlm_grpo.rewards.label_kinds import LabelKind, asked_decimals, kind_of
from vlm_grpo.rewards.reply import Grade
from vlm_grpo.rewards.scorer import Attempt, Scorer
from vlm_grpo.rewards.time_spans import span_in
from vlm_grpo.training.preflight.label_parts import REPLY_SHAPES
from vlm_grpo.training.preflight.scan import RowCheck
from vlm_grpo.training.preflight.tally import Row

# Pairs of replies to a row. Every task reward must score the first reply above the second.

_OPTIONS = "ABCDEFGHIJK"
_USUAL_DECIMALS = 2


@dataclass(frozen=True)
class Pair:
    better: str
    worse: str


def near_misses(kind: LabelKind, label: str, question: str) -> list[Pair]:
    is_chinese = bool(re.search(f"[{HAN}]", label))
    match kind:
        case LabelKind.YES_NO:
            return [Pair(label, "是或否" if is_chinese else "yes or no")]
        case LabelKind.LETTER:
            letter = str(labelled_choice(label))
            return [Pair(label, f"{letter} or {_option_besides(letter)}"), Pair(label, f"not {letter}")]
        case LabelKind.LETTERS:
            letters = str(listed_letters(label, joined=True)).upper()
            other, join = _option_besides(letters), ("" if label.isalpha() else ", ").join
            return [Pair(join(letters[::-1]), join(letters[:-1] + other)), Pair(label, join(letters + other))]
        case LabelKind.UNROUNDED:
            rounded = _rounded(Decimal(clean(label)), asked_decimals(question))
            return [Pair(rounded, _with_another_digit(rounded))]
        case LabelKind.MATHS if re.search(r"\d", label):
            return [Pair(label, _with_another_digit(label))]
        case LabelKind.SHORT_TEXT:
            return [Pair(label, f"不是{label}" if is_chinese else f"not {label}")]
        case LabelKind.CLICK_TARGET:
            box = boxes_in(label)[0]
            x, y = centre_of(box)
            hit, miss = write_point((x, y), "list"), write_point((box[2] + (box[2] - x) / 5, y), "list")
            return [Pair(hit, miss), Pair(hit, f"{hit}, {miss}")]
        case LabelKind.TIME_SPAN if span := span_in(label):
            start, end = span
            length = end - start
            return [Pair(f"[{start:.3f}, {end + length / 10:.3f}]", f"[{start:.3f}, {end + 10 * length:.3f}]")]
    return []


def _option_besides(letters: str) -> str:
    return next(option for option in _OPTIONS if option not in letters)


def _rounded(value: Decimal, decimals: int | None) -> str:
    """Unless the question says otherwise, a value below 1 keeps three digits."""
    if decimals is None:
        decimals = _USUAL_DECIMALS - min(0, value.adjusted())
    return f"{value:.{decimals}f}"


def _with_another_digit(text: str) -> str:
    """Turn 5 into 15: a number that is outside any tolerance but still contains the label as a substring."""
    return re.sub(r"(?=\.?\d)", "1", text, count=1)


AttemptOf = Callable[[Row, str], Attempt]

_TRIED_ROWS = 16
_NO_ANSWER = "I cannot tell."
_ASKS_WHEN = re.compile(r"(?i)\b(?:when|seconds|timestamps?|time (?:span|range|period|interval))\b|何时|时间段")
_BARE_SPAN = re.compile(r"\[?[\d.:]+s? ?(?:,|-|to) ?[\d.:]+s?\]?")
# Labels are treated as class names if there are few distinct labels and each occurs several times.
_MOST_CLASSES, _ROWS_PER_CLASS = 200, 4
_HIGH_PARTIAL_CREDIT = 0.6
_OF_FREE_SYNTAX = (LabelKind.CLICK_TARGET, LabelKind.TIME_SPAN)


class RankingCheck(RowCheck):
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._classes: set[str] = set()

    def check(self, row: Row) -> None:
        example, scorer = row.example, self._scorer
        if example.env or not (label := _label(row)):
            return
        graders = {reward: scorer.grader_name(reward, example) for reward in scorer.config.reward_funcs}
        kind = _kind(row, graders.values())
        self.tally.add("kind", kind.name)
        for reward, grader in graders.items():
            self.tally.add("graded", reward, grader, kind.name, row=row, keep=_TRIED_ROWS)
        if kind is LabelKind.SHORT_TEXT and "default" in graders.values() and len(self._classes) <= _MOST_CLASSES:
            self._classes.add(clean(label))
            self.tally.add("class", clean(label), row=row)

    def label_kinds(self) -> list[dict[str, Any]]:
        return [
            {"kind": LabelKind[name].description, "rows": count, "method": LabelKind[name].method}
            for name, count in self.tally.counts("kind").most_common()
        ]

    @property
    def _tried(self) -> list[tuple[str, str, LabelKind]]:
        return [(reward, grader, LabelKind[name]) for reward, grader, name in self.tally.counts("graded")]

    def conclusions(self) -> list[Finding]:
        """Findings for the built-in graders. The judge is left out, because each call costs money."""
        findings: list[Finding] = []
        for reward, grader, kind in self._tried:
            if grader in METHODS and grader != "llm":
                findings += self._try(reward, grader, kind, [GRADERS[grader].ideal], _plain_attempt)
        return [*findings, *self._similar_classes()]

    def probe_reward_files(self, attempt_of: AttemptOf) -> list[Finding]:
        """Try only the possible task rewards. A reward for format or length need not prefer the right answer."""
        names = [metric_name(reward) for reward in self._scorer.config.reward_funcs]
        tasks = self._scorer.task_rule.roles(names).task
        findings: list[Finding] = []
        for reward, grader, kind in self._tried:
            # A reward file may expect a point or a time span in any syntax.
            if plugin_name(reward) and metric_name(reward) in tasks and kind not in _OF_FREE_SYNTAX:
                try:
                    findings += self._try(reward, grader, kind, REPLY_SHAPES, attempt_of)
                except RunError as error:
                    return findings + error.findings
        return findings

    def _try(
        self, reward: str, grader: str, kind: LabelKind, shapes: Sequence[str], attempt_of: AttemptOf
    ) -> list[Finding]:
        """Try the near misses, in the first reply format where every label scores above a non-answer."""
        key = ("graded", reward, grader, kind.name)
        rows = self.tally.rows(*key)
        rows = [row for row in rows if near_misses(kind, _label(row), row.example.question)]
        misses = [near_misses(kind, _label(row), row.example.question) for row in rows]

        def scores(shape: str, answers: Sequence[str]) -> list[float | None]:
            attempts = [attempt_of(row, shape.format(answer)) for row, answer in zip(rows, answers, strict=True)]
            results = self._scorer.results(reward, attempts)
            return [result.score if isinstance(result, Grade) else None for result in results]

        def misranked(shape: str, pairs: Sequence[Pair]) -> Iterator[tuple[Row, Pair, float, float]]:
            firsts = scores(shape, [pair.better for pair in pairs])
            seconds = scores(shape, [pair.worse for pair in pairs])
            for row, pair, better, worse in zip(rows, pairs, firsts, seconds, strict=True):
                if better is not None and worse is not None and better <= worse:
                    yield row, pair, better, worse

        controls = [Pair(_label(row), _NO_ANSWER) for row in rows]
        shape = next((one for one in shapes if rows and not any(misranked(one, controls))), None)
        for pairs in zip(*misses, strict=True) if shape else ():
            for case in misranked(str(shape), pairs):
                return [_misranking(reward, grader, kind, self.tally.count(*key), *case)]
        return []

    def _similar_classes(self) -> Iterator[Finding]:
        classes = self.tally.counts("class")
        if not 2 <= len(classes) <= min(_MOST_CLASSES, classes.total() // _ROWS_PER_CLASS):
            return
        label, other = max(combinations(classes, 2), key=lambda pair: Indel.normalized_similarity(*pair))
        row = self.tally.rows("class", label)[0]
        (result,) = self._scorer.results("default", [_plain_attempt(row, other)])
        if isinstance(result, Grade) and result.score >= _HIGH_PARTIAL_CREDIT:
            message = (
                f"The labels are {len(classes)} class names, and the default method gives the wrong class "
                f"{excerpt(other)} "
                f"a score of {result.score:.2f} for the label {excerpt(label)}."
            )
            fix, origin = "Use --reward_method all_match, unless you want partial credit.", row.example.origin
            yield Finding("note", "reward-mismatch", message, fix, origin.file, origin.line)


def _kind(row: Row, graders: Collection[str]) -> LabelKind:
    """Some labels do not show their kind, so the row's graders decide first."""
    if any(name in METHODS and METHODS[name].boxes == "many" for name in graders):
        return LabelKind.BOX_LIST
    if "point" in graders and METHODS["point"].can_grade(_label(row)):
        return LabelKind.CLICK_TARGET
    has_video = any(media.kind == "video" for media in row.example.media)
    asks_when = has_video and _ASKS_WHEN.search(row.example.question) and _BARE_SPAN.fullmatch(_label(row))
    if ("temporal_iou" in graders or asks_when) and span_in(_label(row)):
        return LabelKind.TIME_SPAN
    return kind_of(_label(row), row.example.question)


def _label(row: Row) -> str:
    """The row's label. For a GSM8K worked solution, only the final number."""
    return row.example.answer.rpartition("\n#### ")[2].strip()


def _plain_attempt(row: Row, text: str) -> Attempt:
    return Attempt(row.example, text)


def _misranking(
    reward: str, grader: str, kind: LabelKind, count: int, row: Row, pair: Pair, better: float, worse: float
) -> Finding:
    message = (
        f"{count:,} labels are {kind.description}. For {excerpt(_label(row))}, {metric_name(grader)} scores the "
        f"right reply {excerpt(pair.better)} at {better:.3g} and the wrong reply {excerpt(pair.worse)} at "
        f"{worse:.3g}."
    )
    method = f"--reward_{'method' if reward == 'accuracy' else 'funcs'} {kind.method}"
    code, fix = "reward-mismatch", f"Use {method}."
    if grader == kind.method:
        fix = "Write the label as a reply would, or grade it with a reward file."
    elif kind is LabelKind.UNROUNDED:
        code, fix = "reward-unreachable", f"Use {method}, which grades by distance, or round the labels."
        message += " No rounded reply can match such a label."
    elif plugin_name(grader):
        fix = f"Compare the complete answer in the reward, or use {method}."
    elif kind is LabelKind.LETTERS:
        fix = f"Use {method}, unless the order of the letters matters."
    return row.example.origin.warning(code, message, fix)
