"""Detecting whether an EasyR1 reward file expects labels as the rows store them, or converted to text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from vlm_grpo.core.findings import Finding, InputError, RunError, excerpt, raise_errors
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.rewards.catalog import metric_name
from vlm_grpo.rewards.reply import Grade
from vlm_grpo.rewards.scorer import Attempt, Scorer
from vlm_grpo.training.preflight.label_parts import REPLY_SHAPES, possible_answers

_SAMPLED_ROWS = 64
_PROBED_ROWS = 4  # a reward file may be slow or call a paid service
_WRONG_ANSWER = "I cannot tell."


def choose_label_forms(scorer: Scorer, examples: Iterable[Example], report: Callable[[Finding], None]) -> None:
    """If a reward file works with labels as text but not with the original labels, pass it text for this run."""
    undecided = [reward for reward in scorer.easyr1_rewards if reward not in scorer.gets_text_labels]
    if scorer.config.labels_as_text is not None or not undecided:
        return
    raw = list(islice((one for one in examples if one.ground_truth != one.answer), _PROBED_ROWS))
    if not raw:
        return
    for reward in undecided:
        problem = _problem_that_text_solves(scorer, reward, raw)
        scorer.gets_text_labels[reward] = bool(problem)
        if problem:
            message = (
                f"The reward {metric_name(reward)} gets every label as text. "
                f"With the original labels, such as {excerpt(raw[0].ground_truth)}, {problem}"
            )
            fix = "Add --labels_as_text to confirm this, or --labels_as_text false to pass labels unchanged."
            report(raw[0].origin.warning("settings-inferred", message, fix))


def sampled_rows(*datasets: Dataset) -> Iterator[Example]:
    """Evenly spaced, so that every rank and every resumed run chooses the same rows."""
    for rows in datasets:
        for index in range(0, len(rows), 1 + len(rows) // _SAMPLED_ROWS):
            with suppress(InputError):  # the pass over all rows reports it
                yield rows[index]


def _problem_that_text_solves(scorer: Scorer, reward: str, raw: Sequence[Example]) -> str | None:
    unchanged = _prefers_right_answers(scorer, reward, raw)
    if unchanged is True:
        return None
    as_text = _prefers_right_answers(scorer, reward, [replace(one, raw_answer=None) for one in raw])
    if isinstance(unchanged, Finding):
        # If it fails either way, the labels are not the cause, and scoring real replies reports it.
        return None if isinstance(as_text, Finding) else f"it fails: {unchanged.message}"
    return "it scores no right answer above a wrong one." if as_text is True else None


def _prefers_right_answers(scorer: Scorer, reward: str, examples: Sequence[Example]) -> bool | Finding:
    """Whether a right answer scores above a wrong one, or the finding if the reward failed.

    Both answers use the same reply format, so a score for the format does not affect the comparison.
    """

    def scores(shape: str, answers: Sequence[str]) -> list[float]:
        texts = map(shape.format, answers)
        attempts = [Attempt(one, text, [0]) for one, text in zip(examples, texts, strict=True)]
        return [result.score if isinstance(result, Grade) else 0.0 for result in scorer.results(reward, attempts)]

    try:
        for shape in REPLY_SHAPES:
            wrong = scores(shape, [_WRONG_ANSWER] * len(examples))
            for answers in possible_answers(examples):
                if any(a > b for a, b in zip(scores(shape, answers), wrong, strict=True)):
                    return True
    except RunError as error:
        if error.findings[0].code == "reward-timeout":
            raise_errors(error.findings)
        return error.findings[0]
    return False
