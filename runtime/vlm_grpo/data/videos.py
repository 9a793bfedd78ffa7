"""Decoding videos, and choosing their frames."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.core.findings import describe
from vlm_grpo.data.example import Inspected, Media, Origin
from vlm_grpo.data.images import MAX_PIXELS

# Larger frames are scaled down during decoding, to limit memory use. The processors keep fewer pixels anyway.
FRAME_PIXELS = 1280 * 720
_MIN_FRAMES = 4
# A playlist could otherwise make FFmpeg fetch a URL.
_LOCAL_ONLY = {"protocol_whitelist": "file"}


@dataclass(frozen=True)
class Video:
    frames: NDArray[np.uint8]  # [chosen, height, width, 3]
    indices: list[int]
    total_frames: int
    fps: float

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that transformers' processors and vLLM need for frames that are already sampled."""
        timing = {"total_num_frames": self.total_frames, "fps": self.fps, "duration": self.total_frames / self.fps}
        return timing | {"frames_indices": self.indices}


def load_video(media: Media, origin: Origin, fps: float, max_frames: int, max_pixels: int | None) -> Video:
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()  # PyAV's shared reformatter has threads, and hangs in a forked process
    with _opened(media, origin) as (container, stream):
        total = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
        rate = float(stream.average_rate or stream.guessed_rate or 24)
    # The vision towers take frames in pairs.
    count = max(2, min(max(int(total / rate * fps), _MIN_FRAMES), max_frames, total) // 2 * 2)
    wanted = np.linspace(0, total - 1, count).round().astype(int).tolist()
    with _opened(media, origin) as (container, stream):
        frames = {
            index: _upright(frame, reformatter, max_pixels or FRAME_PIXELS)
            for index, frame in enumerate(container.decode(stream))
            if index in wanted
        }
        if frames.keys() != set(wanted):
            raise ValueError("some of its frames do not decode")
        return Video(np.stack([frames[index] for index in wanted]), wanted, total, rate)


def verify_video(media: Media, origin: Origin) -> tuple[int, int]:
    """Decode every frame, and return the width and height."""
    with _opened(media, origin) as (container, stream):
        if not sum(1 for _ in container.decode(stream)):
            raise ValueError("it has no frames")
        return stream.width, stream.height


def inspect_video(media: Media, origin: Origin) -> Inspected:
    size, checksum = verify_video(media, origin), media.checksum()
    return Inspected(size, checksum, checksum)


@contextmanager
def _opened(media: Media, origin: Origin) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        with (
            open(media.source, "rb") if isinstance(media.source, str) else io.BytesIO(media.source) as file,
            av.open(file, "r", options=_LOCAL_ONLY) as container,
        ):
            stream = container.streams.video[0]
            if stream.width * stream.height > MAX_PIXELS:
                raise ValueError(f"its frames are over {MAX_PIXELS:,} pixels")
            yield container, stream
    except FileNotFoundError as error:
        fix = "Correct the path in the row, or the image folder that the path is relative to."
        raise origin.error("video-missing", f"There is no video at {media.label}.", fix) from error
    except (av.FFmpegError, OSError, ValueError, IndexError) as error:
        message = f"The video {media.label} cannot be decoded ({describe(error, 200)})."
        raise origin.error("video-broken", message, "Replace the file or remove the row.") from error


def _upright(frame: Any, reformatter: Any, max_pixels: int) -> NDArray[np.uint8]:
    scale = min(1.0, math.sqrt(max_pixels / (frame.width * frame.height)))
    width, height = max(1, int(frame.width * scale)), max(1, int(frame.height * scale))
    shrunk = reformatter.reformat(frame, format="rgb24", width=width, height=height)
    return np.rot90(shrunk.to_ndarray(), round(frame.rotation / 90))
