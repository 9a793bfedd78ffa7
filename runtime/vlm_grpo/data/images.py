"""Decoding images as a viewer would show them: with EXIF rotation, in RGB, and on a white background."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vlm_grpo.core.findings import InputError, describe
from vlm_grpo.data.boxes import Box
from vlm_grpo.data.example import Inspected, Media, Origin

# Below Pillow's own warning limit.
MAX_PIXELS = 80_000_000


@dataclass(frozen=True)
class Layout:
    """How an image is stored: its size before EXIF rotation, and its EXIF orientation from 1 to 8."""

    size: tuple[int, int]
    orientation: int = 1

    @property
    def shown_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation > 4 else self.size

    def shown_box(self, box: Box) -> Box:
        """Where a box on the stored image is after the rotation."""
        left, top, right, bottom = (box[1], box[0], box[3], box[2]) if self.orientation > 4 else box
        width, height = self.shown_size
        if self.orientation in (2, 3, 6, 7):
            left, right = width - right, width - left
        if self.orientation in (3, 4, 7, 8):
            top, bottom = height - bottom, height - top
        return left, top, right, bottom


def stored_layout(media: Media, origin: Origin) -> Layout:
    with _opened(media, origin) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if image.format == "TIFF" or orientation not in range(1, 9):  # Pillow rotates a TIFF as it opens it
            return Layout(image.size)
        return Layout(image.size, int(orientation))


def load_image(media: Media, origin: Origin) -> Image.Image:
    with _opened(media, origin) as image:
        return to_rgb(image)


def verify_image(media: Media, origin: Origin) -> tuple[int, int]:
    return inspect_image(media, origin).size


def inspect_image(media: Media, origin: Origin) -> Inspected:
    """Decodes the complete file, so that a truncated file is detected."""
    with _opened(media, origin) as image:
        width, height = image.size
        is_rotated = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of the size
        image.load()
        shown = image if image.mode == "RGB" and not image.getexif() else to_rgb(image)
        size = (height, width) if is_rotated else (width, height)
        return Inspected(size, hashlib.sha256(shown.tobytes()).digest() + b"%dx%d" % size, media.checksum())


@contextmanager
def _opened(media: Media, origin: Origin) -> Iterator[Image.Image]:
    try:
        with Image.open(media.source if isinstance(media.source, str) else io.BytesIO(media.source)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large(media, origin)
            yield image
    except FileNotFoundError as error:
        fix = "Correct the path in the row, or the image folder that the path is relative to."
        raise origin.error("image-missing", f"There is no image at {media.label}.", fix) from error
    except Image.DecompressionBombError as error:
        raise _too_large(media, origin) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        message = f"The image {media.label} cannot be decoded ({describe(error, 200)})."
        raise origin.error("image-broken", message, "Replace the file or remove the row.") from error


def _too_large(media: Media, origin: Origin) -> InputError:
    message = f"The image {media.label} is over the limit of {MAX_PIXELS:,} pixels."
    return origin.error("image-too-large", message, "Scale it down.")


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these modes at 255, which turns a 16-bit scan white and a 0-1 float image black.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        top = float(values.max())
        white = (
            65535 if image.mode.startswith("I;16") or top > 255 else 1 if image.mode == "F" and top <= 1 else 255
        )
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
