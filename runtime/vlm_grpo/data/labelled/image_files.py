"""Finds the image files in a folder."""

import os
from pathlib import Path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
# If Pillow cannot decode one of these, its row is reported. It is not left out in silence.
_RARER_SUFFIXES = (".jfif", ".avif", ".heic", ".heif", ".jp2", ".mpo", ".dng", ".ppm", ".pgm")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + _RARER_SUFFIXES) and not is_hidden(os.path.basename(name))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*/") if path.is_dir() and not is_hidden(path.name))


def images_under(folder: Path) -> list[str]:
    """At any depth, sorted. Links to folders are followed, and each folder is read once."""
    images, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        images += [os.path.join(parent, name) for name in files if is_image(name)]
    return sorted(images)
