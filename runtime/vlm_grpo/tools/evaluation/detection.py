"""COCO's AP and OVDEval's NMS-AP over a set of images."""

import contextlib
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.data.boxes import Box, Detection, Frame, View, detections_in, iou
from vlm_grpo.rewards.extraction import last_answer, with_marked_answer
from vlm_grpo.tools.evaluation.coco import Annotation, Category, Image, Truth
from vlm_grpo.tools.evaluation.predictions import CocoDetection, Prediction, Sample
from vlm_grpo.training.estimates import Estimate

_NMS_IOU = 0.5
_RESAMPLES = 400
_CELLS_AT_ONCE = 2**22
_NO_CATEGORY = -(2**31)
_THRESHOLDS = {"ap": slice(None), "ap50": slice(0, 1), "ap75": slice(5, 6)}
Array = NDArray[np.float64]


@dataclass(frozen=True)
class Resampled:
    """A figure, and its value on each bootstrap resample of the images. Equal images give equal resamples."""

    value: float
    resamples: Array

    def __sub__(self, other: "Resampled") -> "Resampled":
        return Resampled(self.value - other.value, self.resamples - other.resamples)

    def estimate(self) -> Estimate:
        low, high = np.nanquantile(self.resamples, [0.025, 0.975])
        return Estimate(self.value, min(self.value, float(low)), max(self.value, float(high)))


@dataclass(frozen=True)
class DetectionScores:
    figures: dict[str, Resampled]  # ap, ap50, ap75 and nms_ap; empty if no image has a true box
    ap_by_label: dict[str, float]
    unknown_labels: Counter[str]


def listed_detections(text: str) -> list[Detection] | None:
    text = with_marked_answer(text, is_box=True)
    listed = detections_in(last_answer(text))
    return detections_in(text) if listed is None else listed


def score_detections(predictions: Sequence[Prediction], annotations: Truth | None) -> DetectionScores:
    """Score each row's first reply. Without annotations, each row is one image, and its label is the truth."""
    truth = annotations or _truth_of_rows(predictions)
    images = [_image_of(one, annotations) for one in predictions] if annotations else truth.images
    ids = {name: number for number, name in truth.names.items()}
    unknown: Counter[str] = Counter()
    found: dict[int, list[CocoDetection]] = {}
    for image, prediction in zip(images, predictions, strict=True):
        sample = prediction.completions[0]
        if annotations and sample.detections is not None:
            detections = sample.detections
        else:
            listed = _in_pixels(_parsed_detections(sample), prediction.view, prediction.view.reply_frame)
            unknown.update(label for label, _ in listed if label not in ids)
            # For a detector's results, `sample.text` lists the boxes that have an area, most confident first.
            confidences = sorted(
                (one.score for one in sample.detections or [] if min(one.bbox[2:]) > 0), reverse=True
            )
            detections = [
                CocoDetection(category_id=ids.get(label, _NO_CATEGORY), bbox=bbox, score=score)
                for (label, bbox), score in zip(listed, confidences + [1.0] * len(listed), strict=False)
            ]
        found.setdefault(image.id, []).extend(detections)
    if not any(not one.iscrowd for image_id in found for one in truth.by_image[image_id]):
        return DetectionScores({}, {}, unknown)
    plain = _evaluate(truth, found)
    suppressed = _evaluate(truth, {key: suppress(one, truth.by_image[key]) for key, one in found.items()})
    figures = _figures(plain) | {"nms_ap": _figures(suppressed)["ap"]}
    by_category = zip(plain.params.catIds, plain.eval["precision"][..., 0, 0].mean(axis=(0, 1)), strict=True)
    return DetectionScores(figures, {truth.names[key]: float(ap) for key, ap in by_category if ap >= 0}, unknown)


def suppress(detections: Sequence[CocoDetection], truths: Sequence[CocoDetection]) -> list[CocoDetection]:
    """OVDEval's NMS: of the boxes that overlap one true box, keep only the most confident, whatever the labels.

    A box is kept if it is the most confident for any true box, or if it overlaps no true box. Among boxes with
    equal confidence, the last box is kept.
    """
    boxes = [_corners(one) for one in detections]
    winners, contenders = set(), set()
    for truth in map(_corners, truths):
        if overlapping := [index for index, box in enumerate(boxes) if iou(box, truth) > _NMS_IOU]:
            winners.add(max(overlapping, key=lambda index: (detections[index].score, index)))
            contenders.update(overlapping)
    return [one for index, one in enumerate(detections) if index in winners or index not in contenders]


def weighted_ap(evaluation: Any, weights: Array) -> Array:
    """The AP of a COCOeval on each resample, with the shape [resamples, IoU thresholds].

    Each row of `weights` is one resample, and says how many times each image occurs in it.
    """
    images = len(evaluation.params.imgIds)
    total = np.zeros((len(weights), len(evaluation.params.iouThrs)))
    categories = np.zeros((len(weights), 1))
    for start in range(0, len(evaluation.evalImgs), images):
        entries = {i: entry for i, entry in enumerate(evaluation.evalImgs[start : start + images]) if entry}
        truths = weights[:, list(entries)] @ [np.count_nonzero(e["gtIgnore"] == 0) for e in entries.values()]
        categories[:, 0] += truths > 0
        image_indices = np.array([i for i, entry in entries.items() for _ in entry["dtScores"]], int)
        if not truths.any() or not len(image_indices):
            continue
        order = np.argsort([-score for entry in entries.values() for score in entry["dtScores"]], kind="stable")
        matched, ignored = (
            np.concatenate([entry[key] for entry in entries.values()], axis=1)[:, order] != 0
            for key in ("dtMatches", "dtIgnore")
        )
        for resamples in np.array_split(np.flatnonzero(truths), 1 + len(weights) * matched.size // _CELLS_AT_ONCE):
            counts = weights[resamples][:, None, image_indices[order]] * ~ignored
            hits = np.cumsum(counts * matched, axis=2)
            precision = hits / np.maximum(np.cumsum(counts, axis=2), 1)
            envelope = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
            reached = np.searchsorted(
                evaluation.params.recThrs, hits / truths[resamples, None, None], side="right"
            )
            total[resamples] += (envelope * np.diff(reached, axis=2, prepend=0)).sum(axis=2)
    return total / len(evaluation.params.recThrs) / np.where(categories > 0, categories, np.nan)


def _figures(evaluation: Any) -> dict[str, Resampled]:
    images = len(evaluation.params.imgIds)
    weights = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), _RESAMPLES)
    resamples, precision = weighted_ap(evaluation, weights.astype(float)), evaluation.eval["precision"]
    return {
        name: Resampled(float(precision[part][precision[part] >= 0].mean()), resamples[:, part].mean(axis=1))
        for name, part in _THRESHOLDS.items()
    }


def _evaluate(truth: Truth, found: dict[int, list[CocoDetection]]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def index(annotations: list[dict[str, Any]]) -> Any:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image_id} for image_id in found],
            "categories": [{"id": number} for number in truth.names],
            "annotations": [one | {"area": max(0.0, one["bbox"][2] * one["bbox"][3])} for one in annotations],
        }
        coco.createIndex()
        return coco

    true = [one.model_dump(mode="json") for image_id in found for one in truth.by_image[image_id]]
    predicted = [one.model_dump(mode="json") | {"image_id": key} for key, some in found.items() for one in some]
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints progress on every call
        evaluation = COCOeval(index(true), index([one | {"id": n} for n, one in enumerate(predicted, 1)]), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _image_of(prediction: Prediction, annotations: Truth) -> Image:
    if image := annotations.image_of(prediction):
        return image
    message = "The annotations have no image with this row's file name or id."
    raise prediction.origin.error("predictions-mismatch", message, "Pass the annotations of these images.")


def _truth_of_rows(predictions: Sequence[Prediction]) -> Truth:
    ids: dict[str, int] = {}
    annotations: list[Annotation] = []
    for image_id, one in enumerate(predictions):
        for label, bbox in _in_pixels(detections_in(one.answer or "") or [], one.view, one.view.label_frame):
            category = ids.setdefault(label, len(ids))
            annotations.append(
                Annotation(id=len(annotations) + 1, image_id=image_id, category_id=category, bbox=bbox)
            )
    return Truth(
        images=[Image(id=image_id) for image_id in range(len(predictions))],
        annotations=annotations,
        categories=[Category(id=number, name=name) for name, number in ids.items()],
    )


def _parsed_detections(sample: Sample) -> list[Detection]:
    return (listed_detections(sample.text) or []) if sample.score.parsed else []


def _in_pixels(detections: list[Detection], view: View, frame: Frame) -> list[tuple[str, Box]]:
    """Pairs of a label and a box in COCO's form: left, top, width, height."""
    boxes = [(str(one.label), view.convert(one.box, frame)) for one in detections if one.box]
    return [(label, (x1, y1, max(0.0, x2 - x1), max(0.0, y2 - y1))) for label, (x1, y1, x2, y2) in boxes]


def _corners(detection: CocoDetection) -> Box:
    left, top, width, height = detection.bbox
    return left, top, left + width, top + height
