"""Example: the common representation of a row, for every file format."""

import hashlib
import itertools
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.boxes import Frame


@dataclass(frozen=True)
class Origin:
    file: str
    line: int

    def error(self, code: str, message: str, fix: str) -> InputError:
        # A message may quote a path or a value of any length.
        return InputError(
            code,
            message if len(message) < 700 else f"{message[:400]} ... {message[-200:]}",
            fix,
            self.file,
            self.line,
        )

    def warning(self, code: str, message: str, fix: str) -> Finding:
        return Finding("warning", code, message, fix, self.file, self.line)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Media:
    """An image or a video: a path, or the bytes of a file."""

    source: str | bytes
    kind: Literal["image", "video"] = "image"

    @property
    def label(self) -> str:
        return self.source if isinstance(self.source, str) else f"<embedded {self.kind}>"

    def checksum(self) -> bytes:
        if isinstance(self.source, bytes):
            return hashlib.sha256(self.source).digest()
        with open(self.source, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()


@dataclass(frozen=True, slots=True)
class Inspected:
    """The properties of an image or a video that are found by decoding it."""

    size: tuple[int, int]  # width and height; for an image, after EXIF rotation
    digest: bytes  # equal for equal content, whatever the file's name
    checksum: bytes  # SHA-256 of the file


Part = str | Media


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def has_video_after_text(self) -> bool:
        """Whether a video follows text on the same line."""
        return any(
            isinstance(text, str) and text[-1:] not in "\n" and isinstance(part, Media) and part.kind == "video"
            for text, part in itertools.pairwise(self.parts)
        )


@dataclass(frozen=True)
class Example:
    messages: tuple[Message, ...]
    question: str  # before any template
    answer: str  # without answer tags; numbers and objects as JSON
    origin: Origin
    method: str = "default"
    columns: dict[str, Any] = field(default_factory=dict)
    tools: list[Any] | None = None  # for the chat template
    warnings: tuple[Finding, ...] = ()
    env: str | None = None  # the environment that runs the row's episodes; None for a single-turn row
    raw_answer: Any = None  # the answer exactly as written in the row
    keys_read: frozenset[str] = frozenset()  # the row's fields that held the question, answer and media
    reply: str | None = None  # the row's final assistant turn, complete with its tags
    box_frame: Frame | None = None  # the frame of the label's boxes, if the file's format fixes it
    has_default_question: bool = False  # the file has no question, so one was made from its classes

    @property
    def ground_truth(self) -> Any:
        """The ground truth that is passed to an EasyR1 reward file."""
        return self.answer if self.raw_answer is None else self.raw_answer

    @property
    def saved_ground_truth(self) -> Any:
        """`ground_truth` for a saved record that also stores `answer`. None if the two are equal."""
        return None if self.ground_truth == self.answer else json.loads(json.dumps(self.ground_truth, default=str))

    @property
    def media(self) -> list[Media]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Media)]

    def chat(self) -> list[dict[str, Any]]:
        """The messages in the form that chat templates and reward files take."""
        return [
            {
                "role": message.role,
                "content": [
                    {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
                    for part in message.parts
                ],
            }
            for message in self.messages
        ]
