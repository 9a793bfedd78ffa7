"""Finding a saved group's images again, and shrinking them to go into the page."""

import base64
import io
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.containers import split_name
from vlm_grpo.data.dataset import Dataset, open_training_rows
from vlm_grpo.data.example import Media, Origin
from vlm_grpo.data.images import load_image
from vlm_grpo.data.videos import load_video
from vlm_grpo.findings import Failure, Finding

_SIDE, _TURN_SIDE = 560, 280
_MOST_A_ROW = 8
_KEYS = ("prompt_key", "answer_key", "image_key", "video_key")


@dataclass(frozen=True)
class Picture:
    label: str
    uri: str | None = None  # None when it cannot be found
    size: tuple[int, int] = (0, 0)  # of the upright original


class Pictures:
    def __init__(self, settings: dict[str, Any], base: Path, problems: list[Finding]) -> None:
        self._keys = {name: settings.get(name) for name in _KEYS}
        self._base, self._problems = base, problems
        self._rows: dict[str, Dataset] = {}

    def of_group(self, record: dict[str, Any]) -> list[Picture]:
        parts = [part["type"] for message in record["prompt"] for part in message["content"]]
        kinds = [kind for kind in parts if kind != "text"]
        labels = enumerate(zip(record["images"][:_MOST_A_ROW], kinds, strict=False))
        return [self._of_row(record, index, label, kind) for index, (label, kind) in labels]

    def of_episode(self, source: str, side: int = _TURN_SIDE) -> Picture:
        """A data URI is decoded and encoded again, so that only a picture gets into the page."""
        is_uri = source.startswith("data:")
        label = "An observation" if is_uri else source
        try:
            data = base64.b64decode(source.partition(";base64,")[2]) if is_uri else str(self._base / source)
            return _picture(label, load_image(Media(data), Origin("", 0)), side)
        except (Failure, ValueError):
            return self._missing(label, "An image of an episode is missing or does not decode.")

    def close(self) -> None:
        for rows in self._rows.values():
            rows.close()

    def _of_row(self, record: dict[str, Any], index: int, label: str, kind: Literal["image", "video"]) -> Picture:
        if label.startswith("data:"):  # an environment drew it
            return self.of_episode(label, _SIDE)
        try:
            is_embedded = label.startswith("<embedded")
            media = self._embedded(record, index) if is_embedded else Media(str(self._base / label), kind)
            return _picture(label, _decoded(media, Origin(record["file"], record["line"])), _SIDE)
        except Failure as failure:
            return self._missing(label, failure.findings[0].message)

    def _embedded(self, record: dict[str, Any], index: int) -> Media:
        """By the row's line: its number among the run's rows would take a pass over all the data to redo."""
        file, origin = record["file"], Origin(record["file"], record["line"])
        if file not in self._rows:
            if not split_name(str(self._base / file))[0].exists():  # or it would be looked for on the Hub
                raise origin.error("file-missing", f"The image is inside {file}, which is not here.", "")
            self._rows[file] = open_training_rows(Settings(data_file_paths=[str(self._base / file)], **self._keys))
        rows = self._rows[file]
        container = rows.sources[0].container
        place = bisect_left(range(len(container)), origin.line, key=lambda row: container.origin(row).line)
        example = rows[place] if place < len(container) else None
        if not example or example.answer != record["answer"] or len(example.media) != len(record["images"]):
            raise origin.error("data-changed", f"{origin} is no longer the row that was trained on.", "")
        return example.media[index]

    def _missing(self, label: str, reason: str) -> Picture:
        if all(problem.code != "report-incomplete" for problem in self._problems):
            fix = "If the data is elsewhere, give the folder that the run was started in as --base_dir."
            self._problems.append(Finding("warning", "report-incomplete", f"Images are left out. {reason}", fix))
        return Picture(label)


def _decoded(media: Media, origin: Origin) -> Image.Image:
    if media.kind == "video":
        return Image.fromarray(load_video(media, origin, fps=1, max_frames=2, max_pixels=_SIDE**2).frames[0])
    return load_image(media, origin)


def _picture(label: str, image: Image.Image, side: int) -> Picture:
    size, stream = image.size, io.BytesIO()
    image.thumbnail((side, side))
    image.save(stream, "JPEG", quality=85)
    return Picture(label, f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}", size)
