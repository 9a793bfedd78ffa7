"""A YOLO data set: a data.yaml, folders of images, and a text file of boxes or polygons for each image."""

import codecs
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from vlm_grpo.config.yaml_file import YAML_SUFFIXES, ConfigFile, read_config
from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import Finding, InputError, excerpt
from vlm_grpo.data.boxes import Box
from vlm_grpo.data.example import Media, Origin
from vlm_grpo.data.images import stored_layout
from vlm_grpo.data.jsonl import open_as_utf8
from vlm_grpo.data.labelled.image_files import images_under, is_image
from vlm_grpo.data.labelled.splits import chosen_split, is_split
from vlm_grpo.data.labelled.tasks import OVERHANG, LabelledRow, detection_row, within

_LINE_FIX = "Write `CLASS x_centre y_centre width height` or `CLASS x1 y1 x2 y2 x3 y3 ...`, as shares from 0 to 1."
_YAML_FIX = "Write `train:` and `names:` for YOLO, or `datasets:` for a list of data sets."


class YoloRows:
    """A row's `line` is its image's position among the split's sorted images."""

    def __init__(self, name: str, images: list[str], names: dict[int, str], keypoint_values: int) -> None:
        self.name, self._images, self._names, self._keypoint_values = name, images, names, keypoint_values

    def __len__(self) -> int:
        return len(self._images)

    def origin(self, index: int) -> Origin:
        return Origin(self.name, index + 1)

    def record(self, index: int) -> LabelledRow:
        image, objects, warnings = self._images[index], [], []
        # As in Ultralytics, the labels refer to the image after its EXIF rotation.
        width, height = stored_layout(Media(image), self.origin(index)).shown_size
        file = _label_file(image)
        for number, line in enumerate(read_text(file, "label file").splitlines() if file else (), 1):
            if not line.strip():
                continue
            origin = Origin(str(file), number)
            (left, top, right, bottom), name = self._object(line, origin)
            if box := within((left * width, top * height, right * width, bottom * height), (width, height)):
                objects.append((box, name))
            else:
                message = "The box has no area, and is left out."
                warnings.append(origin.warning("label-unusable", message, "Correct or remove the line."))
        row = detection_row(image, list(self._names.values()), dict.fromkeys(objects))
        return replace(row, warnings=tuple(warnings))

    def close(self) -> None:
        """Nothing is open."""

    def _object(self, line: str, origin: Origin) -> tuple[Box, str]:
        try:
            number, *values = map(float, line.split())
        except ValueError as error:
            raise origin.error("bad-row", f"The line is not all numbers: {excerpt(line)}.", _LINE_FIX) from error
        if len(values) == 4 + self._keypoint_values:
            values = values[:4]
        if len(values) < 4 or len(values) % 2:
            raise origin.error("bad-row", f"The line has {len(values)} numbers after its class.", _LINE_FIX)
        if not all(-OVERHANG <= value <= 1 + OVERHANG for value in values):
            raise origin.error("bad-row", f"A coordinate is not from 0 to 1: {excerpt(line)}.", _LINE_FIX)
        if not number.is_integer() or int(number) not in self._names:
            fix = "Correct the line, or add the class to `names`. Classes are numbered from 0."
            raise origin.error("bad-row", f"The class {number:g} is not in `names`.", fix)
        if len(values) == 4:
            x, y, width, height = values
            return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), self._names[int(number)]
        xs, ys = values[::2], values[1::2]
        return (min(xs), min(ys), max(xs), max(ys)), self._names[int(number)]


def is_yolo(path: Path) -> bool:
    if path.suffix.lower() not in YAML_SUFFIXES or not path.is_file():
        return False
    values = read_config(path, "data file", _YAML_FIX).values
    return "datasets" not in values and bool({"names", "nc"} & values.keys())


def open_yolo(
    path: Path, split: str | None, held_out: bool, folder: Path | None, findings: list[Finding]
) -> YoloRows:
    """`folder` replaces the file's `path`. The file's `download` script is never run."""
    file = read_config(path, "data file", _YAML_FIX)
    present = [key for key, value in file.values.items() if value and (is_split(key) or key == split)]
    split = chosen_split(present, split, held_out, str(path))
    listed = file.values[split] if isinstance(file.values[split], list) else [file.values[split]]
    images = [image for entry in listed for image in _images(_located(str(entry), split, file, folder))]
    unlabelled = [image for image in images if not _label_file(image)]
    if images and len(unlabelled) == len(images):
        message = f"No image of the split {split!r} has a label file."
        fix = f"The labels of {images[0]} belong in {_label_places(images[0])[0]}."
        raise InputError("file-missing", message, fix, str(path), file.lines.get(split))
    if unlabelled:
        message = (
            f"{len(unlabelled):,} of {len(images):,} images have no label file, so they are read as images with "
            f"no object. The first is {unlabelled[0]}."
        )
        findings.append(Finding("note", "settings-inferred", message, "None needed if they show none.", str(path)))
    return YoloRows(f"{path}@{split}", images, _class_names(file), _keypoint_values(file))


def _located(entry: str, split: str, file: ConfigFile, folder: Path | None) -> Path:
    here, entry = Path(file.path).parent, entry.replace("\\", "/")
    root = Path(str(file.values.get("path") or "").replace("\\", "/")).expanduser()
    # `path` is often a folder of the machine that wrote the file. Roboflow writes ../train for ./train.
    roots = [folder] if folder else [here / root, *([root] if root.parts else []), here]
    places = list(dict.fromkeys(one / name for one in roots for name in (entry.removeprefix("../"), entry)))
    if found := next((place for place in places if place.exists()), None):
        return found
    message = f"The split {split!r} is not at {' or '.join(map(str, places))}."
    fix = "Correct `path` or the split's entry, or pass the data set's root as its image folder."
    raise InputError("file-missing", message, fix, file.path, file.lines.get(split))


def _images(source: Path) -> list[str]:
    """The images in a folder, or those that a text file lists."""
    if source.is_dir():
        return images_under(source)
    with open_as_utf8(source) as stream:
        lines = [os.fsdecode(line.removeprefix(codecs.BOM_UTF8)).strip() for line in stream]
    return sorted(str(_listed_image(line.replace("\\", "/"), source)) for line in lines if is_image(line))


def _listed_image(name: str, listing: Path) -> Path:
    beside = listing.parent / name
    return beside if name.startswith("./") or beside.exists() else Path(name)


def _label_places(image: str) -> list[Path]:
    """With the last `images` in the path replaced by `labels`, and beside the image."""
    path = os.path.abspath(image)
    in_labels = f"{os.sep}labels{os.sep}".join(path.rsplit(f"{os.sep}images{os.sep}", 1))
    return [Path(place).with_suffix(".txt") for place in (in_labels, path)]


def _label_file(image: str) -> Path | None:
    return next((place for place in _label_places(image) if place.is_file()), None)


def _class_names(file: ConfigFile) -> dict[int, str]:
    # BaseLoader keeps names such as `no` and `007` as they are written.
    names: Any = yaml.load(read_text(Path(file.path), "data file"), yaml.BaseLoader).get("names")
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if (
        not isinstance(names, dict)
        or not names
        or not all(key.isdecimal() and isinstance(name, str) and name.strip() for key, name in names.items())
    ):
        fix = "Write `names: [cat, dog]`, or `0: cat` and `1: dog` on lines under `names:`."
        raise InputError("bad-meta", "`names` does not name the classes.", fix, file.path, file.lines.get("names"))
    if file.values.get("nc") is not None and str(file.values["nc"]) != str(len(names)):
        message = f"`nc` is {excerpt(file.values['nc'])}, but `names` has {len(names)} classes."
        raise InputError("bad-meta", message, "Correct `names`, or remove `nc`.", file.path, file.lines.get("nc"))
    return dict(sorted((int(key), name.strip()) for key, name in names.items()))


def _keypoint_values(file: ConfigFile) -> int:
    """How many numbers follow the box on each line of a pose data set."""
    if not (shape := file.values.get("kpt_shape")):
        return 0
    if not isinstance(shape, list) or not all(isinstance(count, int) for count in shape):
        message, line = f"`kpt_shape` cannot be {excerpt(shape)}.", file.lines.get("kpt_shape")
        raise InputError("bad-meta", message, "Write it as [17, 3].", file.path, line)
    return math.prod(shape)
