"""Chooses the saved groups that the page shows, and prepares their replies and boxes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypeVar

from vlm_grpo.core.findings import Finding, describe
from vlm_grpo.data.boxes import Detection, Frame, View, boxes_in, detections_in
from vlm_grpo.rewards.extraction import first_answer, last_answer, with_marked_answer
from vlm_grpo.tools.diagnostics.sources import records_in
from vlm_grpo.tools.report.frames import Frames
from vlm_grpo.tools.report.thumbnails import Thumbnail, ThumbnailLoader

T = TypeVar("T")

_LONGEST_TEXT = 6000
_MAX_REPLIES = 8
_MAX_BOXES = 200


@dataclass(frozen=True)
class ShownTurn:
    role: str
    text: str
    images: list[Thumbnail]


@dataclass(frozen=True)
class Reply:
    turns: list[ShownTurn]
    count: int  # of identical replies
    total: float
    parts: dict[str, float]
    advantage: float
    is_truncated: bool
    boxes: list[Detection]  # in pixels of the original image
    caption: str = ""


@dataclass(frozen=True)
class Card:
    origin: str
    prompt: list[ShownTurn]
    answer: str
    images: list[Thumbnail]
    truth: list[Detection]
    replies: list[Reply]
    left_out: int


@dataclass(frozen=True)
class Sheet:
    title: str
    # Each reward's mean, and its mean standard deviation within a group, over all groups of the step.
    rewards: dict[str, tuple[float, float]]
    cards: list[Card]


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[(len(items) - 1) * number // max(1, count - 1)] for number in range(count)]


@dataclass(frozen=True)
class Gallery:
    images: ThumbnailLoader
    frames: Frames
    groups_per_sheet: int
    problems: list[Finding]

    def of_step(self, path: Path) -> Sheet | None:
        try:
            records = self._records(path)
            cards = [self._card(record) for record in evenly_spaced(records, self.groups_per_sheet)]
            return Sheet(f"Step {step_of_file(path)}", _reward_table(records), cards)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            self._damaged(path, error)
            return None

    def before_and_after(self, first: Path, last: Path) -> Sheet | None:
        """Held-out rows, evenly spaced from the one that gained most to the one that gained least."""
        try:
            before = {(record["file"], record["line"]): record for record in self._records(first)}
            pairs = [(before.get((one["file"], one["line"]), one), one) for one in self._records(last)]
            pairs.sort(key=lambda pair: _total(pair[0]["completions"][0]) - _total(pair[1]["completions"][0]))
            steps = (step_of_file(first), step_of_file(last))
            cards = [self._pair(pair, steps) for pair in evenly_spaced(pairs, self.groups_per_sheet)]
            return Sheet("Held out", {}, cards)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            self._damaged(last, error)
            return None

    def _records(self, path: Path) -> list[dict[str, Any]]:
        """The file's groups, without the per-token values that make up most of the file."""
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
            replace(self._reply(record["completions"][0], 1, self._view(record, card.images)), caption=caption)
            for step, record in by_step.items()
            for caption in ["Before" if step == 0 else f"After step {step}"]
        ]
        return replace(card, replies=replies)

    def _card(self, record: dict[str, Any]) -> Card:
        images = self.images.of_group(record)
        view = self._view(record, images)
        completions = sorted(record["completions"], key=_total, reverse=True)
        counts = Counter(map(_identity, completions))
        shown = evenly_spaced(list({_identity(one): one for one in completions}.values()), _MAX_REPLIES)
        replies = [self._reply(one, counts[_identity(one)], view) for one in shown]
        prompt = [
            ShownTurn(message["role"], _clipped("".join(part.get("text", "") for part in message["content"])), [])
            for message in record["prompt"]
        ]
        truth = _in_pixels(_boxes(record["answer"]), view, view.label_frame) if view else []
        origin, left_out = f"{Path(record['file']).name}:{record['line']}", len(completions)
        left_out -= sum(reply.count for reply in replies)
        return Card(origin, prompt, _clipped(record["answer"]), images, truth, replies, left_out)

    def _view(self, record: dict[str, Any], images: list[Thumbnail]) -> View | None:
        """None unless the row's answer is boxes, or says that there are none."""
        has_boxes = _boxes(record["answer"]) or detections_in(record["answer"]) == []
        if not (has_boxes and images and images[0].uri):
            return None
        if not self.frames.knows_reply_frame:
            message = (
                "The replies' boxes are not drawn: their frame comes from the model's config, which was not found."
            )
            finding = Finding("warning", "report-incomplete", message, "Pass --reply_box_frame, or --base_dir.")
            self.problems.extend([] if finding in self.problems else [finding])
        return self.frames.view(images[0].size)

    def _reply(self, completion: dict[str, Any], count: int, view: View | None) -> Reply:
        text = completion["text"]
        turns = [
            ShownTurn(
                turn["role"], _clipped(turn["text"]), list(map(self.images.of_episode, turn.get("images", [])))
            )
            for turn in completion.get("turns") or [{"role": "assistant", "text": text}]
        ]
        drawn = view and self.frames.knows_reply_frame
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
        message = f"The file does not hold valid saved groups ({describe(error, 120)}), so it is left out."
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
    """The boxes in the answer, without any boxes in the reasoning."""
    text = with_marked_answer(text, is_box=True)
    listed = [one for one in detections_in(last_answer(text)) or [] if one.box]
    return (listed or [Detection(box) for box in boxes_in(first_answer(text))])[:_MAX_BOXES]


def _in_pixels(detections: list[Detection], view: View, frame: Frame) -> list[Detection]:
    return [replace(one, box=view.convert(one.box, frame)) for one in detections if one.box]


def _clipped(text: str) -> str:
    """Removes the middle of a long text, because the end of a reply holds its answer."""
    half = _LONGEST_TEXT // 2
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
