"""A second, forgiving reading of wrong replies, to tell a wrong answer from a right one in the wrong form."""

import json
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from vlm_grpo.data.boxes import Box, Frame, boxes_in, detections_in, iou
from vlm_grpo.evaluation.detection import listed_detections
from vlm_grpo.evaluation.predictions import Prediction, Sample
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.extraction import choice_letter, clean, labelled_choice, last_answer, offers_alternatives

_NUMBER = re.compile(r"(?<![\w.])-?[0-9]{1,30}(?:,[0-9]{3})*(?:\.[0-9]+)?")
_WORD = re.compile(r"\w+")
_NEGATIONS = {"not", "no", "never", "neither", "nor", "t"}  # the last is what remains of n't
_MOST_CLASSES = 100
_BOXES_THAT_TELL_THE_FRAME = 8


@dataclass(frozen=True)
class Reading:
    right: bool
    frame: Frame | None = None  # in which its boxes are right, if that is not the declared one


class LenientReader:
    def __init__(self, predictions: Sequence[Prediction]) -> None:
        labels = {_words(one.answer or "") for one in predictions if not one.boxes} - {""}
        # With few labels, a reply that names several has not chosen.
        self._classes = labels if len(labels) <= _MOST_CLASSES else set()

    def read(self, prediction: Prediction, sample: Sample) -> Reading:
        if sample.score.correct or prediction.is_episode or not prediction.answer:
            return Reading(sample.score.correct)
        if prediction.boxes:
            return _read_boxes(prediction, sample)
        return Reading(self._states(last_answer(sample.text) or sample.text, prediction.answer))

    def _states(self, reply: str, truth: str) -> bool:
        if offers_alternatives(reply.strip().rpartition("\n")[2], truth):
            return False
        if _NUMBER.fullmatch(number := truth.rpartition("####")[2].strip()):
            return [_value(one) for one in _NUMBER.findall(reply)[-1:]] == [_value(number)]
        if letter := labelled_choice(truth):
            return choice_letter(reply) == letter
        # Signs and symbols carry a formula's meaning, so it cannot be compared by its words.
        wanted, said = _words(truth), _words(reply)
        if re.search(r"[\d\\^=+*/]", truth) or not wanted or wanted not in said:
            return False
        rest = said.replace(wanted, " ")
        return not _NEGATIONS & set(rest.split()) and not any(
            other in said for other in self._classes if other not in wanted
        )


def _read_boxes(prediction: Prediction, sample: Sample) -> Reading:
    given = boxes_in(last_answer(sample.text)) or boxes_in(sample.text)[-1:]
    view, strict = prediction.view, prediction.reply(sample)
    truths = [view.convert(box, view.label_frame) for box in boxes_in(strict.truth)]
    frames = [view.reply_frame, *(typing.get_args(Frame) if prediction.image_size else ())]
    given = given[: 1 if prediction.boxes == "one" else _BOXES_THAT_TELL_THE_FRAME]
    overlaps = {frame: _overlap([view.convert(box, frame) for box in given], truths) for frame in frames}
    frame = max(overlaps, key=lambda one: overlaps[one])
    right = overlaps[frame] > 0.5
    if prediction.boxes == "many":
        listed = _list_anywhere(sample.text)
        if listed is None or (sample.score.parsed and frame == view.reply_frame):
            return Reading(False)
        lenient = replace(strict, text=listed, view=replace(view, reply_frame=frame), tags_asked=False)
        right = GRADERS[str(prediction.method)].grade(lenient).accuracy > 0.5
    return Reading(right, frame if right and frame != view.reply_frame else None)


def _overlap(given: list[Box], truths: list[Box]) -> float:
    return sum(max((iou(box, truth) for truth in truths), default=0.0) for box in given)


def _list_anywhere(text: str) -> str | None:
    listed = listed_detections(text)
    if listed is None:
        listed = detections_in(text[text.find("[") : text.rfind("]") + 1])
    return None if listed is None else json.dumps([{"bbox_2d": one.box, "label": one.label} for one in listed])


def _words(text: str) -> str:
    """With a space on each side, so that `in` finds whole words."""
    words = _WORD.findall(clean(text))
    return f" {' '.join(words)} " if words else ""


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
