"""Whether the rewards rank a right reply above a near miss, on a few labels of each kind. No torch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

from rapidfuzz.distance import Indel

from vlm_grpo.findings import Finding, RunError, excerpt
from vlm_grpo.preflight.label_parts import REPLY_SHAPES
from vlm_grpo.preflight.near_misses import Pair, near_misses
from vlm_grpo.preflight.scan import Row, RowCheck
from vlm_grpo.rewards.catalog import GRADERS, METHODS, metric_name, plugin_name
from vlm_grpo.rewards.extraction import clean
from vlm_grpo.rewards.label_kinds import LabelKind, kind_of
from vlm_grpo.rewards.reply import Grade
from vlm_grpo.rewards.scorer import Attempt, Scorer

AttemptOf = Callable[[Row, str], Attempt]

_TRIED_ROWS = 16
_NO_ANSWER = "I cannot tell."
# Labels are taken for class names when there are few different ones, and each comes several times.
_MOST_CLASSES, _ROWS_A_CLASS = 200, 4
_HIGH_PARTIAL_CREDIT = 0.6


class RankingCheck(RowCheck):
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._kinds: Counter[LabelKind] = Counter()
        # By reward, grader and kind of label.
        self._counts: Counter[tuple[str, str, LabelKind]] = Counter()
        self._tried: defaultdict[tuple[str, str, LabelKind], list[Row]] = defaultdict(list)
        self._classes: dict[str, Row] = {}
        self._class_rows = 0

    def check(self, row: Row) -> None:
        example, scorer = row.example, self._scorer
        if example.env or not (label := _label(row)):
            return
        graders = {reward: scorer.grader_name(reward, example) for reward in scorer.settings.reward_funcs}
        detects = any(name in METHODS and METHODS[name].boxes == "many" for name in graders.values())
        kind = LabelKind.BOX_LIST if detects else kind_of(label, example.question)
        self._kinds[kind] += 1
        for reward, grader in graders.items():
            self._counts[reward, grader, kind] += 1
            if len(tried := self._tried[reward, grader, kind]) < _TRIED_ROWS:
                tried.append(row)
        if kind is LabelKind.SHORT_TEXT and "default" in graders.values() and len(self._classes) <= _MOST_CLASSES:
            self._classes.setdefault(clean(label), row)
            self._class_rows += 1

    def label_kinds(self) -> list[dict[str, Any]]:
        return [
            {"kind": kind.description, "rows": count, "method": kind.method}
            for kind, count in self._kinds.most_common()
        ]

    def conclusions(self) -> list[Finding]:
        """Of the built-in graders. The judge is left out, as each verdict is paid for."""
        findings: list[Finding] = []
        for reward, grader, kind in self._tried:
            if grader in METHODS and grader != "llm":
                findings += self._try(reward, grader, kind, [GRADERS[grader].ideal], _plain_attempt)
        return [*findings, *self._similar_classes()]

    def probe_reward_files(self, attempt_of: AttemptOf) -> list[Finding]:
        """Only those that may be the task's: a reward for format or length need not prefer the right answer."""
        names = [metric_name(reward) for reward in self._scorer.settings.reward_funcs]
        tasks = self._scorer.task_rule.roles(names).task
        findings: list[Finding] = []
        for reward, grader, kind in self._tried:
            if plugin_name(reward) and metric_name(reward) in tasks:
                try:
                    findings += self._try(reward, grader, kind, REPLY_SHAPES, attempt_of)
                except RunError as error:
                    return findings + error.findings
        return findings

    def _try(
        self, reward: str, grader: str, kind: LabelKind, shapes: Sequence[str], attempt_of: AttemptOf
    ) -> list[Finding]:
        """In the first shape of reply in which the reward knows every label."""
        rows = self._tried[reward, grader, kind]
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
                return [_misranking(reward, grader, kind, self._counts[reward, grader, kind], *case)]
        return []

    def _similar_classes(self) -> Iterator[Finding]:
        classes = self._classes
        if not 2 <= len(classes) <= min(_MOST_CLASSES, self._class_rows // _ROWS_A_CLASS):
            return
        label, other = max(combinations(classes, 2), key=lambda pair: Indel.normalized_similarity(*pair))
        row = classes[label]
        (result,) = self._scorer.results("default", [_plain_attempt(row, other)])
        if isinstance(result, Grade) and result.score >= _HIGH_PARTIAL_CREDIT:
            message = (
                f"The labels are {len(classes)} class names, and under default the wrong class {excerpt(other)} "
                f"earns {result.score:.2f} for {excerpt(label)}."
            )
            fix, origin = "Use --reward_method all_match, unless partial credit is meant.", row.example.origin
            yield Finding("note", "reward-mismatch", message, fix, origin.file, origin.line)


def _label(row: Row) -> str:
    """Of GSM8K's worked solutions, the final number."""
    return row.example.answer.rpartition("\n#### ")[2].strip()


def _plain_attempt(row: Row, text: str) -> Attempt:
    return Attempt(row.example, text)


def _misranking(
    reward: str, grader: str, kind: LabelKind, count: int, row: Row, pair: Pair, better: float, worse: float
) -> Finding:
    message = (
        f"{count:,} labels are {kind.description}. For {excerpt(_label(row))}, {metric_name(grader)} gives the "
        f"right reply {excerpt(pair.better)} {better:.3g} and the wrong reply {excerpt(pair.worse)} {worse:.3g}."
    )
    method = f"--reward_{'method' if reward == 'accuracy' else 'funcs'} {kind.method}"
    code, fix = "reward-mismatch", f"Use {method}."
    if grader == kind.method:
        fix = "Write the label as a reply would, or grade it with a reward file."
    elif kind is LabelKind.UNROUNDED:
        code, fix = "reward-unreachable", f"Use {method}, which grades by distance, or round the labels."
        message += " No rounded reply can earn such a label."
    elif plugin_name(grader):
        fix = f"Compare the whole answer in the reward, or use {method}."
    elif kind is LabelKind.LETTERS:
        fix = f"Use {method}, unless the order of the letters counts."
    return row.example.origin.warning(code, message, fix)
