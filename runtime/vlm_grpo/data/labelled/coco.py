"""A COCO annotation file as one detection row for each image."""

import io
import json
import math
import os
import re
from array import array
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from vlm_grpo.core.findings import Finding, InputError, excerpt
from vlm_grpo.data.boxes import Box
from vlm_grpo.data.example import Media, Origin
from vlm_grpo.data.images import Layout, stored_layout
from vlm_grpo.data.jsonl import json_problem, too_deep
from vlm_grpo.data.labelled.tasks import OVERHANG, LabelledRow, detection_row, within

_IMAGES = re.compile(r'"images"\s*:\s*\[\s*\{[^{}]*"(?:file_name|coco_url)"')
_OTHER_SECTION = re.compile(r'"(?:annotations|categories)"\s*:\s*\[\s*\{')
_ROW_KEY = re.compile(r'"(?:conversations|prompt|problem|messages|query)"\s*:\s*["\[]')
_KEPT_OF_ANNOTATIONS = ("id", "image_id", "category_id", "bbox", "iscrowd")
_FORMAT_FIX = (
    "Pass a COCO file of detections, with `images`, `annotations` and `categories`, such as instances_*.json."
)
_BOX_FIX = "Check that each bbox is [x, y, width, height], in pixels."
_PROBED_IMAGES = 20


@dataclass(slots=True)
class _Image:
    id: Any
    file_name: str
    size: tuple[Any, Any]
    # Five numbers for each object: its corners, and its class's position. Tuples would take six times the memory.
    objects: "array[float]" = field(default_factory=lambda: array("d"))


class CocoDetections:
    """A row's `line` is its image's position in `images`."""

    def __init__(self, path: Path, content: dict[str, Any], folder: Path | None, findings: list[Finding]) -> None:
        self.name = str(path)
        for key in ("images", "annotations", "categories"):
            if not isinstance(content.get(key), list) or not all(isinstance(one, dict) for one in content[key]):
                raise InputError("bad-annotations", f"The file has no list of `{key}`.", _FORMAT_FIX, self.name)
        images, classes = self._read_images(content["images"]), self._read_classes(content)
        self._images, self._classes = list(images.values()), list(classes.values())
        left_out = self._add_objects(content["annotations"], images, {key: n for n, key in enumerate(classes)})
        if left_out:
            message = f"Left out {' and '.join(f'{count:,} {what}' for what, count in left_out.items())}."
            findings.append(Finding("note", "settings-inferred", message, "None needed.", self.name))
        self._root = folder or _image_folder(path, [image.file_name for image in self._images[:_PROBED_IMAGES]])

    def __len__(self) -> int:
        return len(self._images)

    def origin(self, index: int) -> Origin:
        return Origin(self.name, index + 1)

    def record(self, index: int) -> LabelledRow:
        image, origin = self._images[index], self.origin(index)
        path = str(self._root / image.file_name)
        layout, objects, warnings = stored_layout(Media(path), origin), [], []
        is_stored_frame = _is_labelled_as_stored(image, layout, origin)
        for start in range(0, len(image.objects), 5):
            left, top, right, bottom, number = image.objects[start : start + 5]
            box: Box = (left, top, right, bottom)
            box = layout.shown_box(box) if is_stored_frame else box
            if not (inside := within(box, layout.shown_size)):
                message = f"The box {excerpt(list(box))} is outside the image {image.file_name}."
                raise origin.error("box-outside-image", message, _BOX_FIX)
            if max(abs(a - b) for a, b in zip(box, inside, strict=True)) > OVERHANG * max(layout.size):
                message = f"The box {excerpt(list(box))} passes the edge of {image.file_name}, and is cut there."
                warnings.append(origin.warning("box-outside-image", message, _BOX_FIX))
            objects.append((inside, self._classes[int(number)]))
        if objects and layout.orientation != 1 and (None in image.size or layout.size == layout.shown_size):
            message = (
                f"{image.file_name} has an EXIF rotation, and its size in the file does not show whether the "
                "labelling tool applied it. The boxes are read as drawn on the rotated image."
            )
            warnings.append(origin.warning("box-frame", message, "Look at `check --contact_sheet FILE.png`."))
        row = detection_row(path, self._classes, objects)
        return replace(row, columns={"id": image.id}, warnings=tuple(warnings))

    def close(self) -> None:
        """Nothing is open."""

    def _read_images(self, entries: list[dict[str, Any]]) -> dict[str, _Image]:
        images: dict[str, _Image] = {}
        for entry in entries:
            # LVIS has no file_name. Its URLs end in the folder and the file, as in train2017/1.jpg.
            name = entry.get("file_name") or "/".join(str(entry.get("coco_url") or "").split("/")[-2:])
            if not name or not isinstance(name, str) or entry.get("id") is None:
                raise self._error(f"This image lacks an `id` or a `file_name`: {excerpt(entry, 150)}.")
            if str(entry["id"]) in images:
                raise self._error(f"Two images have the id {excerpt(entry['id'])}.")
            size = _numbers([entry.get("width"), entry.get("height")], 2)
            known = (size[0], size[1]) if size and all(size) else (None, None)
            images[str(entry["id"])] = _Image(entry["id"], name.replace("\\", "/"), known)
        return images

    def _read_classes(self, content: dict[str, Any]) -> dict[str, str]:
        used = {str(one.get("category_id")) for one in content["annotations"]}
        parents = {
            str(one.get("supercategory"))
            for one in content["categories"]
            if one.get("supercategory") != one.get("name")
        }
        classes: dict[str, str] = {}
        for entry in content["categories"]:
            key, name = str(entry.get("id")), "" if entry.get("name") is None else str(entry["name"]).strip()
            if not name or key in classes:
                raise self._error(f"This category has no `name`, or repeats an `id`: {excerpt(entry, 150)}.")
            if key in used or name not in parents:  # Roboflow lists the classes' common parent as a category
                classes[key] = name
        if not classes:
            raise self._error("The file has no categories.")
        return classes

    def _add_objects(
        self, annotations: list[dict[str, Any]], images: dict[str, _Image], classes: dict[str, int]
    ) -> Counter[str]:
        """Returns how many annotations were left out, by reason."""
        left_out: Counter[str] = Counter()
        for entry in annotations:
            image, number = images.get(str(entry.get("image_id"))), classes.get(str(entry.get("category_id")))
            if image is None or number is None:
                raise self._error(f"This annotation names an unknown image or category: {excerpt(entry, 150)}.")
            if not (box := _numbers(entry.get("bbox"), 4)):
                raise self._error(f"This annotation has no bbox [x, y, width, height]: {excerpt(entry, 150)}.")
            left, top, width, height = box
            # Some tools write a negative width or height for a box that was drawn from another corner.
            (left, right), (top, bottom) = sorted((left, left + width)), sorted((top, top + height))
            if entry.get("iscrowd") in (1, "1"):
                left_out["crowd regions (iscrowd)"] += 1
            elif round(left, 2) == round(right, 2) or round(top, 2) == round(bottom, 2):
                left_out["boxes with no area"] += 1
            else:
                image.objects.extend((left, top, right, bottom, number))
        return left_out

    def _error(self, message: str) -> InputError:
        return InputError("bad-annotations", message, f"Correct the file. {_FORMAT_FIX}", self.name)


def read_coco(stream: IO[bytes], head: bytes, path: Path) -> dict[str, Any] | None:
    """The file's content. If it is not COCO, returns None and rewinds the stream."""
    start = head.decode("utf-8-sig", "ignore").lstrip()
    has_section = _IMAGES.search(start) or (_OTHER_SECTION.search(start) and not _ROW_KEY.search(start))
    if not start.startswith("{") or not has_section:
        return None
    if re.match(r"[^\n]*\}\s*\n\s*\{", start):  # JSONL, which may be too large to parse at once
        return None
    text = io.TextIOWrapper(stream, "utf-8-sig")
    try:
        content: dict[str, Any] = json.load(text, object_hook=_without_masks)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        message = f"This is not valid JSON at column {error.colno}: {json_problem(error)}."
        raise InputError("bad-json", message, "Export or copy the file again.", str(path), error.lineno) from error
    except UnicodeDecodeError as error:
        raise InputError("bad-encoding", "The file is not UTF-8 text.", "Save it as UTF-8.", str(path)) from error
    except ValueError as error:
        raise InputError("bad-json", "A number has too many digits.", "Put it in quotes.", str(path)) from error
    except RecursionError as error:
        raise too_deep(Origin(str(path), 1)) from error
    finally:
        text.detach().seek(0)
    return content if _IMAGES.search(start) or {"annotations", "categories"} <= content.keys() else None


def _without_masks(entry: dict[str, Any]) -> dict[str, Any]:
    """Polygons are most of a large file, so each is dropped as soon as it is parsed."""
    return (
        {key: entry[key] for key in _KEPT_OF_ANNOTATIONS if key in entry}
        if "image_id" in entry and "category_id" in entry
        else entry
    )


def _numbers(values: Any, count: int) -> list[float] | None:
    try:
        numbers = [float(value) for value in values] if isinstance(values, list) else []
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None


def _is_labelled_as_stored(image: _Image, layout: Layout, origin: Origin) -> bool:
    """Whether the boxes refer to the image before its EXIF rotation. The size in the annotations shows that."""
    if image.size in ((None, None), layout.shown_size):
        return False
    if image.size == layout.size:
        return True
    message = (
        f"The annotations give {image.file_name} the size {image.size[0]:g}x{image.size[1]:g}, but it is "
        f"{layout.shown_size[0]}x{layout.shown_size[1]}, so its boxes would be misplaced."
    )
    raise origin.error("box-frame", message, "Use the images that were labelled, or export the labels again.")


def _image_folder(path: Path, names: list[str]) -> Path:
    """Where COCO, Roboflow, CVAT and FiftyOne keep the images, relative to the annotations."""
    here, split = path.parent, path.stem.rpartition("_")[2]
    above = here.parent if here.name not in ("", "..") else here / ".."
    places = [
        folder / name for folder in (here, above) for name in ("", split, f"images/{split}", "images", "data")
    ]
    return max(places, key=lambda place: sum(os.path.isfile(place / name) for name in names))
