"""The geometry of the zoom tool. All boxes are in pixels of the original image."""

import math
import random

from PIL import Image

from vlm_grpo.data.boxes import Box, has_area

Region = tuple[int, int, int, int]

_MAX_ASPECT = 20  # processors reject or distort very thin images


def region_of(box: Box, size: tuple[int, int], min_side: int) -> Region | None:
    """The part of the box inside the image, grown if it is small or thin. None if there is no such part."""
    left, top, right, bottom = inside = _intersection(box, (0, 0, *size))
    if not has_area(inside):
        return None
    least = max(min_side, math.ceil(max(right - left, bottom - top) / _MAX_ASPECT))
    (x1, x2), (y1, y2) = _grown(left, right, least, size[0]), _grown(top, bottom, least, size[1])
    return x1, y1, x2, y2


def moved_at_random(region: Region, size: tuple[int, int], rng: random.Random) -> Region:
    width, height = region[2] - region[0], region[3] - region[1]
    left, top = rng.randint(0, size[0] - width), rng.randint(0, size[1] - height)
    return left, top, left + width, top + height


def cropped(image: Image.Image, region: Region, max_pixels: int) -> Image.Image:
    crop = image.crop(region)
    scale = math.sqrt(max_pixels / (crop.width * crop.height))
    size = max(1, int(crop.width * scale)), max(1, int(crop.height * scale))
    return crop.resize(size, Image.Resampling.LANCZOS) if scale < 1 else crop


def coverage(target: Box, region: Region) -> float:
    """The share of the target's area that lies inside the region."""
    left, top, right, bottom = shared = _intersection(target, region)
    if not has_area(shared):
        return 0.0
    return (right - left) * (bottom - top) / ((target[2] - target[0]) * (target[3] - target[1]))


def _intersection(a: Box, b: Box) -> Box:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def _grown(low: float, high: float, least: int, limit: int) -> tuple[int, int]:
    start, stop = math.floor(low), math.ceil(high)
    length = min(limit, max(least, stop - start))
    start = min(max(0, (start + stop - length) // 2), limit - length)
    return start, start + length
