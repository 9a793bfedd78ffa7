"""Sends one question to a server or a local model, with the template and image sizes of training.

Asking a server does not itself need torch.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_grpo.config.components import DeviceConfig, PolicyConfig, SamplingConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.boxes import Detection, Frame, View
from vlm_grpo.data.example import Example, Media, Message, Origin
from vlm_grpo.data.images import verify_image
from vlm_grpo.data.row_parts import apply_templates, place_media
from vlm_grpo.data.templates import FormatPrompt, Templates
from vlm_grpo.models.names import require_model_folder
from vlm_grpo.tools.export.usage import Usage, format_prompt_path, read_usage, run_settings
from vlm_grpo.tools.serving.drawing import boxes_of
from vlm_grpo.tools.serving.endpoint import Endpoint, Reply

if TYPE_CHECKING:
    from vlm_grpo.models.encoding import Encoder
    from vlm_grpo.models.source import ModelSource

ORIGIN = Origin("<question>", 1)
_DEFAULT_LENGTH = 256


@dataclass(frozen=True)
class AskOptions:
    model_name_or_path: str | None = None
    endpoint: str | None = None
    endpoint_model: str | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 42
    timeout: float = 600.0
    usage: dict[str, Any] = field(default_factory=dict)  # overrides the values that the model records
    loading: dict[str, Any] = field(default_factory=dict)  # the trainer's settings, such as bf16


@dataclass(frozen=True)
class Answer:
    prompt: str
    reply: Reply
    frame: Frame | None
    boxes: list[Detection]  # in pixels of the first image; empty when the frame is unknown


class Asker:
    def __init__(self, options: AskOptions, report: Callable[[Finding], None]) -> None:
        self._options, self._report, name = options, report, options.model_name_or_path
        if name:
            require_model_folder(name)
        self._usage = (read_usage(name) if name else Usage(resize_first=True)).overridden(options.usage)
        if not name and self._usage.reply_box_frame == "resized":
            fix = "Add --model_name_or_path, so that the processor can be loaded."
            message = "The box frame `resized` needs the model's processor, to compute the resized image size."
            raise InputError("setting-missing", message, fix)

    def ask(self, question: str, images: list[str]) -> Answer:
        media = [Media(path) for path in images]
        sizes = [verify_image(one, ORIGIN) for one in media]
        self._complete_usage()
        example, usage = self._example(question, media), self._usage
        reply = self._ask_server(example) if self._options.endpoint else self._ask_model(example)
        if not reply.finished:
            message = f"The reply was cut off at {self._length} tokens."
            self._report(Finding("warning", "reply-cut", message, "Raise --max_completion_length."))
        frame, boxes = usage.reply_box_frame, []
        if sizes and frame and (found := boxes_of(reply.text)):
            view = View(sizes[0], self._opened[1].image_cost(sizes[0]).resized if frame == "resized" else None)
            boxes = [Detection(view.convert(one.box, frame), one.label) for one in found if one.box]
        return Answer(example.messages[0].text, reply, frame, boxes)

    @property
    def _length(self) -> int:
        return self._usage.max_completion_length or _DEFAULT_LENGTH

    @cached_property
    def _settings(self) -> Settings:
        options = self._options
        sampling = {"temperature": options.temperature or 1.0, "top_p": options.top_p}
        values = self._usage.settings() | options.loading | sampling | {"max_completion_length": self._length}
        return Settings(model_name_or_path=options.model_name_or_path, **values)

    @cached_property
    def _opened(self) -> "tuple[ModelSource, Encoder]":
        from vlm_grpo.training.model_setup import open_model

        return open_model(self._settings)

    def _complete_usage(self) -> None:
        """An export already has a complete Usage, so its server can be asked without importing torch."""
        options = self._options
        if not (name := options.model_name_or_path):
            return
        limits_given = bool(options.usage.keys() & {"min_pixels", "max_pixels"})
        if self._usage.resize_first is None or limits_given:
            from vlm_grpo.tools.export.completion import complete_usage

            self._usage = complete_usage(
                self._usage, self._opened[1], run_settings(Path(name).expanduser()), self._report
            )
        if options.endpoint and limits_given and not self._usage.resize_first:
            message = (
                "For this model, the server's own processor applies the pixel limits, so `ask` cannot change them."
            )
            fix = "Pass the limits to `checkpoint export`, and serve that export."
            raise InputError("settings-conflict", message, fix)

    def _example(self, question: str, media: list[Media]) -> Example:
        usage = self._usage
        jinja = FormatPrompt(format_prompt_path(usage.format_prompt)) if usage.format_prompt else None
        templates = Templates(usage.question_template, None, jinja)
        parts = apply_templates(place_media(question, media, ORIGIN), templates, False, ORIGIN)
        return Example((Message("user", tuple(parts)),), question, "", ORIGIN)

    def _ask_server(self, example: Example) -> Reply:
        options = self._options
        with closing(
            Endpoint(str(options.endpoint), options.endpoint_model, options.timeout, 1, self._usage)
        ) as server:
            sampling: dict[str, Any] = {"temperature": options.temperature, "top_p": options.top_p}
            return server.reply(example, max_tokens=self._length, seed=options.seed, **sampling)[0]

    def _ask_model(self, example: Example) -> Reply:
        from vlm_grpo.generation.builtin.sampler import BuiltinSampler
        from vlm_grpo.generation.sampler import Request
        from vlm_grpo.models.device import choose_placement, reporting_out_of_memory
        from vlm_grpo.models.loading import load_weights, make_policy

        settings, (source, encoder) = self._settings, self._opened
        request = Request(encoder.encode(example), 1, (self._options.seed,) if self._options.temperature else None)
        placement = choose_placement(DeviceConfig.of(settings), self._report)
        with reporting_out_of_memory(lambda: "sample"):
            policy = make_policy(
                PolicyConfig.of(settings),
                load_weights(PolicyConfig.of(settings), source, placement, keep_4bit=True),
                encoder,
                placement,
            )
            (group,) = BuiltinSampler(policy, encoder, SamplingConfig.of(settings)).sample([request], 0)
        return Reply(group.completions[0].text, group.completions[0].finished)
