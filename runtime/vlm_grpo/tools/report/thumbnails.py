"""Finds the images of a saved group, and makes thumbnails of them for the page."""

import base64
import io
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from vlm_grpo.config.components import DataConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Failure, Finding
from vlm_grpo.data.containers import split_name
from vlm_grpo.data.dataset import Dataset, open_training_rows
from vlm_grpo.data.example import Media, Origin
from vlm_grpo.data.images import load_image
from vlm_grpo.data.videos import load_video

_SIDE, _TURN_SIDE = 560, 280
_MAX_IMAGES_PER_ROW = 8
_KEYS = ("prompt_key", "answer_key", "image_key", "video_key")


@dataclass(frozen=True)
class Thumbnail:
    label: str
    uri: str | None = None  # None if the image cannot be found
    size: tuple[int, int] = (0, 0)  # of the original image, after EXIF rotation


class ThumbnailLoader:
    def __init__(self, settings: dict[str, Any], base: Path, problems: list[Finding]) -> None:
        self._keys = {name: settings.get(name) for name in _KEYS}
        self._base, self._problems = base, problems
        self._rows: dict[str, Dataset] = {}

    def of_group(self, record: dict[str, Any]) -> list[Thumbnail]:
        parts = [part["type"] for message in record["prompt"] for part in message["content"]]
        kinds = [kind for kind in parts if kind != "text"]
        labels = enumerate(zip(record["images"][:_MAX_IMAGES_PER_ROW], kinds, strict=False))
        return [self._of_row(record, index, label, kind) for index, (label, kind) in labels]

    def of_episode(self, source: str, side: int = _TURN_SIDE) -> Thumbnail:
        """A data URI is decoded and encoded again, so that nothing but an image gets into the page."""
        is_uri = source.startswith("data:")
        label = "An observation" if is_uri else source
        try:
            data = base64.b64decode(source.partition(";base64,")[2]) if is_uri else str(self._base / source)
            return _thumbnail(label, load_image(Media(data), Origin("", 0)), side)
        except (Failure, ValueError):
            return self._missing(label, "An image of an episode is missing or does not decode.")

    def close(self) -> None:
        for rows in self._rows.values():
            rows.close()

    def _of_row(
        self, record: dict[str, Any], index: int, label: str, kind: Literal["image", "video"]
    ) -> Thumbnail:
        if label.startswith("data:"):  # the image comes from an environment
            return self.of_episode(label, _SIDE)
        try:
            is_embedded = label.startswith("<embedded")
            media = self._embedded(record, index) if is_embedded else Media(str(self._base / label), kind)
            return _thumbnail(label, _decoded(media, Origin(record["file"], record["line"])), _SIDE)
        except Failure as failure:
            return self._missing(label, failure.findings[0].message)

    def _embedded(self, record: dict[str, Any], index: int) -> Media:
        """Finds the row by its line in the file, because its index in the run would need a pass over all data."""
        file, origin = record["file"], Origin(record["file"], record["line"])
        if file not in self._rows:
            if not split_name(str(self._base / file))[0].exists():  # prevents a lookup on the Hub
                raise origin.error("file-missing", f"The image is inside {file}, which was not found.", "")
            settings = Settings(data_file_paths=[str(self._base / file)], **self._keys)
            self._rows[file] = open_training_rows(DataConfig.of(settings))
        rows = self._rows[file]
        container = rows.sources[0].container
        place = bisect_left(range(len(container)), origin.line, key=lambda row: container.origin(row).line)
        example = rows[place] if place < len(container) else None
        if not example or example.answer != record["answer"] or len(example.media) != len(record["images"]):
            raise origin.error("data-changed", f"{origin} is no longer the row that was trained on.", "")
        return example.media[index]

    def _missing(self, label: str, reason: str) -> Thumbnail:
        if all(problem.code != "report-incomplete" for problem in self._problems):
            fix = "If the data is elsewhere, pass the folder that the run was started in as --base_dir."
            self._problems.append(Finding("warning", "report-incomplete", f"Images are left out. {reason}", fix))
        return Thumbnail(label)


def _decoded(media: Media, origin: Origin) -> Image.Image:
    if media.kind == "video":
        return Image.fromarray(load_video(media, origin, fps=1, max_frames=2, max_pixels=_SIDE**2).frames[0])
    return load_image(media, origin)


def _thumbnail(label: str, image: Image.Image, side: int) -> Thumbnail:
    size, stream = image.size, io.BytesIO()
    image.thumbnail((side, side))
    image.save(stream, "JPEG", quality=85)
    return Thumbnail(label, f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}", size)
