"""A folder for each class: `root/CLASS/a.jpg`, or `root/SPLIT/CLASS/a.jpg`."""

import hashlib
import os
import unicodedata
from pathlib import Path

from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.example import Origin
from vlm_grpo.data.labelled.image_files import images_under, is_image, subfolders
from vlm_grpo.data.labelled.splits import chosen_split, is_split
from vlm_grpo.data.labelled.tasks import CLASS_METHOD, LabelledRow, class_question

_NOT_CLASSES = {"images", "labels", "annotations", "masks", "jpegimages"}


class ClassFolders:
    """A row's `line` is its position among the rows."""

    def __init__(self, folder: Path, images: dict[str, list[str]], classes: set[str]) -> None:
        self.name, self.question = str(folder), class_question(classes)
        rows = [(path, label) for label, paths in images.items() for path in paths]
        # A fixed shuffle, so that a slice or an evenly spaced sample has every class.
        self._rows = sorted(
            rows, key=lambda row: hashlib.sha256(os.fsencode(Path(row[0]).relative_to(folder))).digest()
        )

    def __len__(self) -> int:
        return len(self._rows)

    def origin(self, index: int) -> Origin:
        return Origin(self.name, index + 1)

    def record(self, index: int) -> LabelledRow:
        path, label = self._rows[index]
        return LabelledRow(self.question, label, [path], method=CLASS_METHOD)

    def close(self) -> None:
        """Nothing is open."""


def open_class_folders(
    root: Path, split: str | None, held_out: bool, findings: list[Finding]
) -> ClassFolders | None:
    """Returns None if no subfolder has an image."""
    folder = root
    if splits := {path.name: path for path in subfolders(root) if is_split(path.name) and subfolders(path)}:
        folder = splits[chosen_split([*splits], split, held_out, str(root))]
    if not (images := _images_by_class(folder)):
        return None
    if not splits and split not in (None, "train"):
        fix = f"Remove @{split}. To use part of the rows, write a slice such as @train[:90%]."
        raise InputError("bad-value", f"The folder has no subfolder for the split {split!r}.", fix, str(root))
    classes = set(images)
    if is_split((absolute := Path(os.path.abspath(folder))).name):
        # Every split asks the same question, even if one lacks a class.
        for other in subfolders(absolute.parent):
            if is_split(other.name) and other != absolute:
                classes |= _images_by_class(other).keys()
    if len(classes) < 2 or all(name.lower() in _NOT_CLASSES or is_split(name) for name in images):
        message = (
            f"The folder has images in {', '.join(images)}, but no file of rows and no folder for each class."
        )
        fix = (
            "Pass the file that holds the labels, such as a data.yaml. Or make two or more folders named by class."
        )
        raise InputError("no-rows", message, fix, str(folder))
    if loose := sorted(name for name in os.listdir(folder) if is_image(name)):
        message = f"{len(loose):,} images, such as {loose[0]}, are in no class's folder, and are left out."
        findings.append(Finding("warning", "files-left-out", message, "Move each into its class.", str(folder)))
    return ClassFolders(folder, images, classes)


def _images_by_class(folder: Path) -> dict[str, list[str]]:
    # macOS stores the accents of a file name as separate characters.
    found = {unicodedata.normalize("NFC", path.name): images_under(path) for path in subfolders(folder)}
    return {name: images for name, images in found.items() if images}
