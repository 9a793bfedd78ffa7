"""Lenient grading: checks wrong replies a second time, to find correct answers in the wrong format."""

import json
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from vlm_grpo.data.boxes import Box, Frame, boxes_in, detections_in, iou
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.extraction import choice_letter, clean, labelled_choice, last_answer, offers_alternatives
from vlm_grpo.tools.evaluation.detection import listed_detections
from vlm_grpo.tools.evaluation.predictions import Prediction, Sample

_NUMBER = re.compile(r"(?<![\w.])-?[0-9]{1,30}(?:,[0-9]{3})*(?:\.[0-9]+)?")
_WORD = re.compile(r"\w+")
_NEGATIONS = {"not", "no", "never", "neither", "nor", "t"}  # "t" is what _WORD leaves of "n't"
_MAX_CLASSES = 100
_MAX_BOXES_FOR_FRAME_GUESS = 8


@dataclass(frozen=True)
class Reading:
    right: bool
    frame: Frame | None = None  # the frame in which the reply's boxes are correct, if not the declared frame


class LenientReader:
    def __init__(self, predictions: Sequence[Prediction]) -> None:
        labels = {_words(one.answer or "") for one in predictions if not one.boxes} - {""}
        # If there are few distinct labels, they are classes, and a reply that names several classes is wrong.
        self._classes = labels if len(labels) <= _MAX_CLASSES else set()

    def read(self, prediction: Prediction, sample: Sample) -> Reading:
        if sample.score.correct or prediction.is_episode or not prediction.answer:
            return Reading(sample.score.correct)
        if prediction.boxes == "point":
            return _read_point(prediction, sample)
        if prediction.boxes:
            return _read_boxes(prediction, sample)
        return Reading(self._contains_answer(last_answer(sample.text) or sample.text, prediction.answer))

    def _contains_answer(self, reply: str, truth: str) -> bool:
        if offers_alternatives(reply.strip().rpartition("\n")[2], truth):
            return False
        if _NUMBER.fullmatch(number := truth.rpartition("####")[2].strip()):
            return [_value(one) for one in _NUMBER.findall(reply)[-1:]] == [_value(number)]
        if letter := labelled_choice(truth):
            return choice_letter(reply) == letter
        # A formula's meaning depends on its signs and symbols, so formulas cannot be compared by their words.
        wanted, said = _words(truth), _words(reply)
        if re.search(r"[\d\\^=+*/]", truth) or not wanted or wanted not in said:
            return False
        rest = said.replace(wanted, " ")
        return not _NEGATIONS & set(rest.split()) and not any(
            other in said for other in self._classes if other not in wanted
        )


def _read_point(prediction: Prediction, sample: Sample) -> Reading:
    view, strict = prediction.view, prediction.reply(sample)
    for frame in [view.reply_frame, *(typing.get_args(Frame) if prediction.image_size else ())]:
        if GRADERS["point"].grade(replace(strict, view=replace(view, reply_frame=frame))).score:
            return Reading(True, None if frame == view.reply_frame else frame)
    return Reading(False)


def _read_boxes(prediction: Prediction, sample: Sample) -> Reading:
    predicted = boxes_in(last_answer(sample.text)) or boxes_in(sample.text)[-1:]
    view, strict = prediction.view, prediction.reply(sample)
    truths = [view.convert(box, view.label_frame) for box in boxes_in(strict.truth)]
    frames = [view.reply_frame, *(typing.get_args(Frame) if prediction.image_size else ())]
    predicted = predicted[: 1 if prediction.boxes == "one" else _MAX_BOXES_FOR_FRAME_GUESS]
    overlaps = {frame: _overlap([view.convert(box, frame) for box in predicted], truths) for frame in frames}
    frame = max(overlaps, key=lambda one: overlaps[one])
    right = overlaps[frame] > 0.5
    if prediction.boxes == "many":
        listed = _list_anywhere(sample.text)
        if listed is None or (sample.score.parsed and frame == view.reply_frame):
            return Reading(False)
        lenient = replace(strict, text=listed, view=replace(view, reply_frame=frame), tags_asked=False)
        right = GRADERS[str(prediction.method)].grade(lenient).accuracy > 0.5
    return Reading(right, frame if right and frame != view.reply_frame else None)


def _overlap(predicted: list[Box], truths: list[Box]) -> float:
    return sum(max((iou(box, truth) for truth in truths), default=0.0) for box in predicted)


def _list_anywhere(text: str) -> str | None:
    listed = listed_detections(text)
    if listed is None:
        listed = detections_in(text[text.find("[") : text.rfind("]") + 1])
    return None if listed is None else json.dumps([{"bbox_2d": one.box, "label": one.label} for one in listed])


def _words(text: str) -> str:
    """The text's words, with a space on each side so that `in` matches only complete words."""
    words = _WORD.findall(clean(text))
    return f" {' '.join(words)} " if words else ""


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
