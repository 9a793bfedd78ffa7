"""The saved groups that the page shows: which ones, and their replies with their boxes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypeVar

from vlm_grpo.data.boxes import Detection, Frame, View, boxes_in, detections_in
from vlm_grpo.diagnostics.sources import records_in
from vlm_grpo.findings import Finding, describe
from vlm_grpo.report.frames import Frames
from vlm_grpo.report.pictures import Picture, Pictures
from vlm_grpo.rewards.extraction import first_answer, last_answer
from vlm_grpo.rewards.markers import with_marked_answer

T = TypeVar("T")

_LONGEST_TEXT = 6000
_MOST_REPLIES = 8
_MOST_BOXES = 200


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    pictures: list[Picture]


@dataclass(frozen=True)
class Reply:
    turns: list[Turn]
    count: int  # of identical replies
    total: float
    parts: dict[str, float]
    advantage: float
    is_cut: bool
    boxes: list[Detection]  # in the original's pixels
    caption: str = ""


@dataclass(frozen=True)
class Card:
    origin: str
    prompt: list[Turn]
    answer: str
    pictures: list[Picture]
    truth: list[Detection]
    replies: list[Reply]
    left_out: int


@dataclass(frozen=True)
class Sheet:
    title: str
    # Each reward's mean, and its mean deviation within a group, over all groups of the step.
    rewards: dict[str, tuple[float, float]]
    cards: list[Card]


def spaced(items: Sequence[T], count: int) -> list[T]:
    """That many, evenly from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[(len(items) - 1) * number // max(1, count - 1)] for number in range(count)]


@dataclass(frozen=True)
class Gallery:
    pictures: Pictures
    frames: Frames
    groups_a_sheet: int
    problems: list[Finding]

    def of_step(self, path: Path) -> Sheet | None:
        try:
            records = self._records(path)
            cards = [self._card(record) for record in spaced(records, self.groups_a_sheet)]
            return Sheet(f"Step {step_of_file(path)}", _reward_table(records), cards)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            self._damaged(path, error)
            return None

    def before_and_after(self, first: Path, last: Path) -> Sheet | None:
        """Held-out rows, evenly from the one that gained most to the one that gained least."""
        try:
            before = {(record["file"], record["line"]): record for record in self._records(first)}
            pairs = [(before.get((one["file"], one["line"]), one), one) for one in self._records(last)]
            pairs.sort(key=lambda pair: _total(pair[0]["completions"][0]) - _total(pair[1]["completions"][0]))
            steps = (step_of_file(first), step_of_file(last))
            cards = [self._pair(pair, steps) for pair in spaced(pairs, self.groups_a_sheet)]
            return Sheet("Held out", {}, cards)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            self._damaged(last, error)
            return None

    def _records(self, path: Path) -> list[dict[str, Any]]:
        """Without the numbers for each token, which are most of a file."""
        records = []
        for _, record in records_in(path, self.problems):
            kept = ("text", "turns", "score", "advantage", "finished")
            record["completions"] = [{k: one[k] for k in kept if k in one} for one in record["completions"]]
            records.append(record)
        return records

    def _pair(self, records: tuple[dict[str, Any], ...], steps: tuple[int, ...]) -> Card:
        card = self._card(records[-1] | {"completions": []})
        by_step = dict(zip(steps, records, strict=True))
        replies = [
            replace(self._reply(record["completions"][0], 1, self._view(record, card.pictures)), caption=caption)
            for step, record in by_step.items()
            for caption in ["Before" if step == 0 else f"After step {step}"]
        ]
        return replace(card, replies=replies)

    def _card(self, record: dict[str, Any]) -> Card:
        pictures = self.pictures.of_group(record)
        view = self._view(record, pictures)
        completions = sorted(record["completions"], key=_total, reverse=True)
        counts = Counter(map(_identity, completions))
        shown = spaced(list({_identity(one): one for one in completions}.values()), _MOST_REPLIES)
        replies = [self._reply(one, counts[_identity(one)], view) for one in shown]
        prompt = [
            Turn(message["role"], _clipped("".join(part.get("text", "") for part in message["content"])), [])
            for message in record["prompt"]
        ]
        truth = _in_pixels(_boxes(record["answer"]), view, view.label_frame) if view else []
        origin, left_out = f"{Path(record['file']).name}:{record['line']}", len(completions)
        left_out -= sum(reply.count for reply in replies)
        return Card(origin, prompt, _clipped(record["answer"]), pictures, truth, replies, left_out)

    def _view(self, record: dict[str, Any], pictures: list[Picture]) -> View | None:
        """None unless the row's answer is boxes, or says that there are none."""
        has_boxes = _boxes(record["answer"]) or detections_in(record["answer"]) == []
        if not (has_boxes and pictures and pictures[0].uri):
            return None
        if not self.frames.knows_replies:
            message = "The replies' boxes are not drawn: the model's config, which tells their frame, is not here."
            finding = Finding("warning", "report-incomplete", message, "Pass --reply_box_frame, or --base_dir.")
            self.problems.extend([] if finding in self.problems else [finding])
        return self.frames.view(pictures[0].size)

    def _reply(self, completion: dict[str, Any], count: int, view: View | None) -> Reply:
        text = completion["text"]
        turns = [
            Turn(turn["role"], _clipped(turn["text"]), list(map(self.pictures.of_episode, turn.get("images", []))))
            for turn in completion.get("turns") or [{"role": "assistant", "text": text}]
        ]
        drawn = view and self.frames.knows_replies
        return Reply(
            turns,
            count,
            _total(completion),
            {name: float(value) for name, value in completion["score"]["parts"].items()},
            float(completion.get("advantage", 0)),
            not completion.get("finished", True),
            _in_pixels(_boxes(text), view, view.reply_frame) if view and drawn else [],
        )

    def _damaged(self, path: Path, error: Exception) -> None:
        message = f"These are not saved groups ({describe(error, 120)}), so they are left out."
        self.problems.append(Finding("warning", "report-incomplete", message, "Remove the file.", str(path)))


def step_of_file(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def _total(completion: dict[str, Any]) -> float:
    return float(completion["score"]["total"])


def _identity(completion: dict[str, Any]) -> str:
    return repr((completion["text"], completion.get("turns"), completion["score"]["parts"]))


def _reward_table(records: Sequence[dict[str, Any]]) -> dict[str, tuple[float, float]]:
    def by_group(name: str) -> Iterator[list[float]]:
        for record in records:
            parts = (one["score"]["parts"] for one in record["completions"])
            if values := [part[name] for part in parts if name in part]:
                yield values

    names = dict.fromkeys(n for record in records for one in record["completions"] for n in one["score"]["parts"])
    return {
        name: (
            fmean(value for values in by_group(name) for value in values),
            fmean(stdev(values) if len(values) > 1 else 0 for values in by_group(name)),
        )
        for name in names
    }


def _boxes(text: str) -> list[Detection]:
    """Those of the answer, not those tried out while reasoning."""
    text = with_marked_answer(text, is_box=True)
    listed = [one for one in detections_in(last_answer(text)) or [] if one.box]
    return (listed or [Detection(box) for box in boxes_in(first_answer(text))])[:_MOST_BOXES]


def _in_pixels(detections: list[Detection], view: View, frame: Frame) -> list[Detection]:
    return [replace(one, box=view.convert(one.box, frame)) for one in detections if one.box]


def _clipped(text: str) -> str:
    """The end of a reply holds its answer."""
    half = _LONGEST_TEXT // 2
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
