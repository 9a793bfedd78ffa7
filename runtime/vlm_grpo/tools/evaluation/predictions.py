"""A prediction is one row with its replies, and one line of predictions.jsonl. The figures come from these."""

import hashlib
import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from vlm_grpo.core.files import FORMAT_VERSION
from vlm_grpo.data.boxes import LIST_BOX, Frame, Syntax, View
from vlm_grpo.data.example import Example, Media, Origin
from vlm_grpo.rewards.catalog import GRADERS, METHODS, Boxes
from vlm_grpo.rewards.grounding import is_detection_list, is_one_box
from vlm_grpo.rewards.reply import Reply
from vlm_grpo.rewards.scorer import Score, Scorer

Size = tuple[PositiveInt, PositiveInt]


class Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class CocoDetection(Record):
    category_id: int
    bbox: tuple[float, float, float, float]  # left, top, width, height
    score: float = 1.0


class SavedTurn(Record):
    role: str
    text: str
    reward: float | None = None


class Episode(Record):
    ending: str
    problem: str | None = None  # why the environment failed


class Sample(Record):
    text: str
    score: Score = Field(default_factory=Score)
    finished: bool | None = None
    token_ids: list[int] | None = None
    episode: Episode | None = None
    turns: list[SavedTurn] | None = None
    detections: list[CocoDetection] | None = None  # a detector's results, which include confidences


class Prediction(Record):
    format_version: int = FORMAT_VERSION
    file: str
    line: int
    id: str | None = None
    images: list[str] = []
    question: str | None = None
    answer: str | None = None
    raw_answer: Any = None  # the answer as the row stores it, if that differs from `answer`
    method: str | None = None
    tags_asked: bool | None = None
    image_size: Size | None = None
    resized_size: Size | None = None
    image_grid_thw: list[int] | None = None
    box_frame: Frame | None = None
    reply_box_frame: Frame | None = None
    box_syntax: Syntax = "json"
    completions: list[Sample] = Field(min_length=1)
    # Set if a model answered the row: the row's index, and a digest of its prompt and label.
    row: int | None = None
    digest: str | None = None
    columns: dict[str, Any] = Field({}, exclude=True)  # for reward files

    @property
    def origin(self) -> Origin:
        return Origin(self.file, self.line)

    @property
    def boxes(self) -> Boxes | None:
        return GRADERS[self.method].boxes if self.method in GRADERS else None

    @property
    def is_episode(self) -> bool:
        return self.completions[0].episode is not None

    @property
    def view(self) -> View:
        if not self.image_size:
            return View()
        frames = (self.box_frame or "pixels", self.reply_box_frame or "pixels")
        return View(self.image_size, self.resized_size, *frames)

    def reply(self, sample: Sample) -> Reply:
        return Reply(sample.text, self.answer or "", 0, self.view, self.box_syntax, bool(self.tags_asked))


def describe_row(example: Example, scorer: Scorer) -> dict[str, Any]:
    """The fields of a Prediction that come from its row."""
    row_id = example.columns.get("id", example.columns.get("image_id"))
    graders = [name for name in scorer.graders_of(example) if name in METHODS]
    return {
        "file": example.origin.file,
        "line": example.origin.line,
        "id": None if row_id is None else str(row_id),
        "images": [_name(media) for media in example.media],
        "question": example.question,
        "answer": example.answer,
        "raw_answer": example.saved_ground_truth,
        # If a reward file grades the row, the row's own method is kept, so that IoU and AP are still computed.
        "method": graders[0] if graders else None if example.env else example.method,
        "tags_asked": any("<answer>" in message.text for message in example.messages),
    }


def row_digest(example: Example) -> str:
    files = [os.path.getsize(media.source) for media in example.media if isinstance(media.source, str)]
    asked = (example.chat(), [os.path.basename(_name(media)) for media in example.media], files)
    graded = (example.answer, example.method, example.env, example.columns)
    return hashlib.sha256(repr((asked, graded)).encode()).hexdigest()[:16]


def box_method(answers: list[str]) -> str | None:
    """The reward method for these labels if they are all boxes, otherwise None."""
    if any("bbox_2d" in answer for answer in answers) and all(map(is_detection_list, answers)):
        return "od_ap"
    if answers and all((LIST_BOX.fullmatch(one) or "bbox_2d" in one) and is_one_box(one) for one in answers):
        return "iou"
    return None


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'The value'}: {problem['msg']}"


def _name(media: Media) -> str:
    if isinstance(media.source, str):
        return media.source
    return f"embedded-{hashlib.sha256(media.source).hexdigest()[:16]}"
