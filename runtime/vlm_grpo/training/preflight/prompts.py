"""The rows as the model's own processor sees them."""

import inspect
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.data.generated import STUB_PROMPT
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.training.preflight.environments import EnvironmentCheck
from vlm_grpo.training.preflight.given_replies import GivenReplies, GivenReplyCheck
from vlm_grpo.training.preflight.ideal import IdealCheck
from vlm_grpo.training.preflight.remembered import digest_of
from vlm_grpo.training.preflight.rows import RunRows
from vlm_grpo.training.preflight.scan import RowCheck
from vlm_grpo.training.preflight.tally import Row
from vlm_grpo.training.teacher_setup import TeacherFiles, open_teacher

_PROBE_SIDE_LIMIT = 4096


class PromptCheck(RowCheck):
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._longest = 0

    def check(self, row: Row) -> None:
        length = self._encoder.measure(row.example, row.sizes)
        self._encoder.check_length(row.example, length)
        if len(row.example.media) > len(row.sizes):
            self.tally.add("video")
        if any(message.has_video_after_text for message in row.example.messages):
            self.tally.add("video after text")
        if row.example.question != STUB_PROMPT:
            self.count(row, length)

    def count(self, row: Row, length: int) -> None:
        self.tally.add("length", length, row=row if length > self._longest else None)
        self._longest = max(self._longest, length)

    @property
    def has_video(self) -> bool:
        return bool(self.tally.count("video"))

    @property
    def has_video_after_text(self) -> bool:
        return bool(self.tally.count("video after text"))

    @property
    def worst(self) -> Example | None:
        """The first of the longest prompts."""
        lengths = self.tally.counts("length")
        return self.tally.example("length", max(lengths)) if lengths else None

    def statistics(self) -> dict[str, int]:
        lengths = sorted(self.tally.counts("length").elements())
        return {"min": lengths[0], "median": median_low(lengths), "max": lengths[-1]} if lengths else {}


@dataclass(frozen=True)
class Measured:
    rows: RunRows
    prompts: PromptCheck
    ideal: IdealCheck
    teacher: TeacherFiles | None


def measure_rows(
    rows: RunRows, encoder: Encoder, rewards: RewardSources, settings: Settings, console: Console
) -> Measured:
    family, scorer = encoder.family, rewards.scorer
    scorer.family_frame, scorer.box_syntax = family.box_frame, family.box_syntax
    if not family.takes_task_templates:
        rows = rows.without_task_template()
    prompts, ideal = PromptCheck(encoder), IdealCheck(scorer, settings, encoder)
    rewards.environments.report = console.report
    rewards.environments.box_syntax = family.box_syntax
    rewards.environments.view_of = lambda size: scorer.view(size, encoder.image_cost(size).resized)
    environments = EnvironmentCheck(rewards.environments, settings, encoder)
    teacher = open_teacher(settings, encoder, console.report)
    checks = [prompts, ideal, environments, *([PromptCheck(teacher.encoder)] if teacher else [])]
    encoders = [encoder, *([teacher.encoder] if teacher else [])]
    identity = digest_of(*map(_identity, encoders)) if rows.shared else ""
    rows = rows.passing(checks, "Measuring prompts", settings, console, identity)
    if settings.supervised:  # held-out rows need no reply
        check = GivenReplyCheck(GivenReplies(settings, scorer, encoder))
        checked = replace(rows, held_out=Dataset.of([])).passing([check], "Checking replies", settings, console)
        rows = replace(checked, held_out=rows.held_out, columns=rows.columns)
    for opened, length in environments.openings:
        prompts.count(Row(0, opened, []), length)
    for finding in _pixel_findings(encoder, settings) + _unused_settings(encoder, settings, prompts.has_video):
        console.report(finding)
    if settings.share_prompt and (obstacle := family.prompt_sharing_obstacle):
        what = "prompt" if family.shares_media or not family.media_kinds else "prompt and images"
        message = f"This model runs its {what} once per reply, because {obstacle}."
        console.report(Finding("note", "plain-path", message, "None needed; the update is the same, only slower."))
    return Measured(rows.for_training(settings, console), prompts, ideal, teacher)


def _identity(encoder: Encoder) -> list[Any]:
    """Everything that decides the tokens of a prompt and of a reply. A checkpoint has the same as its model."""
    tokenizer, family = encoder.tokenizer, encoder.family
    vocabulary = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    parts = (getattr(encoder.processor, f"{kind}_processor", None) for kind in ("image", "video"))
    media = [part.to_json_string() for part in parts if part]
    probe_cost = encoder.image_cost((640, 480)) if "image" in family.media_kinds else None
    source = Path(inspect.getfile(type(family))).read_bytes()  # it may be the user's own
    return [
        vocabulary,
        encoder.processor.chat_template,
        media,
        probe_cost,
        source,
        encoder.end_ids,
        encoder.episode_limit,
    ]


def _pixel_findings(encoder: Encoder, settings: Settings) -> list[Finding]:
    """Pass an oversized image through the processor, because some versions accept a limit and then ignore it."""
    if not encoder.family.media_kinds or not (settings.max_pixels or settings.min_pixels):
        return []
    if encoder.resizes_first:
        message = (
            "This processor cuts images into tiles of a fixed size, so pixel limits only resize the images "
            "before tiling."
        )
        fix = "Limit the image tokens with --max_anyres_num or --processor_kwargs, which are saved with the model."
        return [Finding("warning", "pixel-limit", message, fix)]
    if not settings.max_pixels:
        return []
    side = min(2 * math.isqrt(settings.max_pixels) + 64, _PROBE_SIDE_LIMIT)
    resized = encoder.image_cost((side, side)).resized
    if resized and math.prod(resized) > settings.max_pixels:
        message = f"The processor resizes a large image to {resized[0]}x{resized[1]}, which is over max_pixels."
        return [
            Finding("error", "pixel-limit", message, "Raise the limit, or remove do_resize from processor_kwargs.")
        ]
    return []


def _unused_settings(encoder: Encoder, settings: Settings, has_video: bool) -> list[Finding]:
    family, reasons = encoder.family, {}
    if not family.tile_limit:
        reasons["max_anyres_num"] = "only InternVL takes it"
    if not family.media_kinds:
        names = ("max_pixels", "min_pixels", "freeze_vision_modules", "freeze_vision_tower", "freeze_projector")
        reasons |= dict.fromkeys(names, "the model has no vision")
    if not family.has_tower:
        reasons["freeze_vision_tower"] = "the model has no vision tower"
    if not has_video:
        reasons |= dict.fromkeys(("video_fps", "video_max_frames"), "no row has a video")
    unused = {name: reason for name, reason in reasons.items() if settings.changed(name)}
    template = str(encoder.processor.chat_template)
    unused |= {
        key: "the chat template does not read it" for key in settings.chat_template_kwargs if key not in template
    }
    return [
        Finding("note", "setting-no-effect", f"{name} has no effect: {why}.", "Remove it, if you set it.")
        for name, why in unused.items()
    ]
