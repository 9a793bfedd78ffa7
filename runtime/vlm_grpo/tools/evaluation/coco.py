"""Reads COCO annotation files, as ground truth and as rows to evaluate, and COCO result files."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vlm_grpo.core.findings import InputError, excerpt
from vlm_grpo.data.example import Origin
from vlm_grpo.data.jsonl import open_as_utf8
from vlm_grpo.tools.evaluation.matching import matching_paths
from vlm_grpo.tools.evaluation.predictions import CocoDetection, Prediction, Record, Sample, first_problem

MAX_ANNOTATION_BYTES = 2**30
_QUESTION = (
    "Detect each of these in the image: {}. Answer with a JSON list of objects with the keys "
    '"bbox_2d" and "label", or with None if there are none.'
)
_FORMAT_FIX = "Pass a COCO file with `images`, `annotations` and `categories`."


class Image(Record):
    id: int
    file_name: str = ""
    width: int = 0
    height: int = 0
    # In OVDEval, each image has its own labels to ask for: the true labels, and similar but false labels.
    text: tuple[str, ...] = ()
    neg_text: tuple[str, ...] = ()


class Category(Record):
    id: int
    name: str


class Annotation(CocoDetection):
    id: int
    image_id: int
    iscrowd: int = 0


class Truth(Record):
    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category]

    @cached_property
    def names(self) -> dict[int, str]:
        return {category.id: category.name for category in self.categories}

    @cached_property
    def by_image(self) -> dict[int, list[Annotation]]:
        found: dict[int, list[Annotation]] = {image.id: [] for image in self.images}
        for annotation in self.annotations:
            found[annotation.image_id].append(annotation)
        return found

    @cached_property
    def images_by_id(self) -> dict[str, Image]:
        return {str(image.id): image for image in self.images}

    @cached_property
    def _images_by_name(self) -> dict[str, list[Image]]:
        found = defaultdict(list)
        for image in self.images:
            found[Path(image.file_name).name].append(image)
        return found

    def image_of(self, prediction: Prediction) -> Image | None:
        """Find the image by file name, or by id if the name is not enough. A row's id is often just its number."""
        by_id = self.images_by_id.get(prediction.id or "")
        if not prediction.images or prediction.images[0].startswith("embedded-"):
            return by_id
        named = self._images_by_name.get(Path(prediction.images[0]).name, [])
        if len(named) > 1:
            matches = matching_paths(prediction.images[0], [image.file_name for image in named])
            named = [image for image in named if image.file_name in matches] or named
        if len(named) == 1:
            return named[0]
        return by_id if by_id and (by_id in named or not by_id.file_name) else None

    def as_text(self, detections: list[CocoDetection]) -> str:
        items = [
            {"bbox_2d": [left, top, left + width, top + height], "label": self.names[one.category_id]}
            for one in detections
            for left, top, width, height in [one.bbox]
            if width > 0 and height > 0
        ]
        return json.dumps(items, ensure_ascii=False)


def read_truth(path: Path) -> Truth:
    with open_as_utf8(path) as stream:
        if stream.seek(0, 2) > MAX_ANNOTATION_BYTES:
            message = f"The annotations are over the limit of {MAX_ANNOTATION_BYTES >> 30} GiB."
            raise InputError("file-too-large", message, "Keep only the images to evaluate.", str(path))
        stream.seek(0)
        try:
            truth = Truth.model_validate_json(stream.read().removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise InputError("bad-annotations", f"{first_problem(error)}.", _FORMAT_FIX, str(path)) from error
    if problem := _inconsistency(truth):
        raise InputError("bad-annotations", f"{problem}.", "Correct the file.", str(path))
    return truth


def _inconsistency(truth: Truth) -> str | None:
    for kind, entries in (("images", truth.images), ("annotations", truth.annotations)):
        if not entries:
            return f"The file has no {kind}"
        if len({entry.id for entry in entries}) < len(entries):
            return f"Two {kind} have the same id"
    for one in truth.annotations:
        if str(one.image_id) not in truth.images_by_id or one.category_id not in truth.names:
            return f"Annotation {one.id} names an image or a category that is not in the file"
    return None


@dataclass
class CocoRows:
    """A container with one detection question per image. A row's `line` is the image's position in the file."""

    name: str
    truth: Truth

    def __len__(self) -> int:
        return len(self.truth.images)

    def origin(self, index: int) -> Origin:
        return Origin(self.name, index + 1)

    def record(self, index: int) -> Any:
        image = self.truth.images[index]
        # The labels are sorted, so that their order does not reveal which labels are true.
        labels = sorted({*image.text, *image.neg_text} or set(self.truth.names.values()))
        answer = self.truth.as_text([one for one in self.truth.by_image[image.id] if not one.iscrowd])
        question = _QUESTION.format(json.dumps(labels, ensure_ascii=False))
        return {
            "id": image.id,
            "image": image.file_name,
            "conversations": [{"value": question}, {"value": answer}],
        }

    def close(self) -> None:
        """Nothing is open."""


def predictions_of_results(results: list[tuple[Origin, Any]], truth: Truth, name: str) -> list[Prediction]:
    """One prediction per annotated image. In this format, an image without entries had no detections."""
    found: dict[str, list[CocoDetection]] = {image_id: [] for image_id in truth.images_by_id}
    for origin, record in results:
        try:
            detection = CocoDetection.model_validate(record)
        except ValidationError as error:
            fix = "Write image_id, category_id, bbox and score."
            raise origin.error("bad-predictions", f"{first_problem(error)}.", fix) from error
        if str(record.get("image_id")) not in found or detection.category_id not in truth.names:
            message = f"The image or the category of {excerpt(record, 120)} is not in the annotations."
            raise origin.error("predictions-mismatch", message, "Pass the annotations that these results are for.")
        found[str(record["image_id"])].append(detection)
    predictions = []
    for line, (image_id, detections) in enumerate(found.items(), start=1):
        text = truth.as_text(sorted(detections, key=lambda one: -one.score))
        file_name = truth.images_by_id[image_id].file_name
        predictions.append(
            Prediction(
                file=name,
                line=line,
                id=image_id,
                images=[file_name] if file_name else [],
                tags_asked=False,
                reply_box_frame="pixels",
                completions=[Sample(text=text, detections=detections)],
            )
        )
    return predictions
