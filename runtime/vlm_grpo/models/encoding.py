"""The one way from an example to tokens and pixels. Preflight, rollout, training and evaluation all use it."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from torch import Tensor

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.example import Example, Media, Message, Origin, Part
from vlm_grpo.data.images import load_image
from vlm_grpo.data.videos import Video, load_video
from vlm_grpo.findings import InputError, describe
from vlm_grpo.models.adapter import Adapter
from vlm_grpo.models.chat import ChatRenderer
from vlm_grpo.models.replies import REPLY_TAGS, ReplyDecoder, end_token_ids

Size = tuple[int, int]

_REPLY_MARK = "zqREPLYqz"
_PIECE = 2**16  # characters
_TOKENS_A_CUT = 256  # more than a cut through a word or a special token can add
PROBE = Origin("<generated>", 0)


@dataclass(frozen=True)
class EncodedMedia:
    kind: str
    key: str  # equal for equal pixels
    inputs: dict[str, Tensor]


@dataclass(frozen=True)
class Prompt:
    example: Example
    inputs: dict[str, Tensor]  # everything the processor returned, for a batch of one
    media: tuple[EncodedMedia, ...]
    # Of the original, and as the model sees it. Boxes refer to this image.
    first_image_sizes: tuple[Size | None, Size | None] = (None, None)
    # What the episodes that follow this prompt saw, each encoded once.
    observations: dict[tuple[Message, ...], "Prompt"] = field(default_factory=dict)

    @property
    def token_ids(self) -> Tensor:
        return self.inputs["input_ids"][0]

    def __len__(self) -> int:
        return len(self.token_ids)

    def without_tensors(self) -> "Prompt":
        """For a group that is kept only to be counted or logged."""
        return replace(self, inputs={}, media=(), observations={})


# A part of an episode after its prompt: sampled tokens, or an observation.
Stretch = Sequence[int] | Prompt


@dataclass(frozen=True)
class ImageCost:
    tokens: int
    resized: Size | None
    grid: list[int] | None  # image_grid_thw, which VLM-R1's reward files read


class Encoder:
    def __init__(
        self, settings: Settings, adapter: Adapter, processor: Any, generation_config: Any = None
    ) -> None:
        self.adapter = adapter
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._settings = settings
        limits = (settings.min_pixels, settings.max_pixels)
        self.resizes_first = any(limits) and not adapter.limit_pixels(processor, *limits)
        names = self.tokenizer.convert_ids_to_tokens(sorted(adapter.placeholder_ids()))
        self._placeholders = set(filter(None, [*names, getattr(processor, "image_token", None)]))
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        reserved = sorted((special - {*REPLY_TAGS}) | self._placeholders)
        self._reserved = re.compile("|".join(map(re.escape, reserved)) or "(?!)")
        self._costs: dict[tuple[Size, int], ImageCost] = {}
        self._chat = ChatRenderer(processor, settings, bool(adapter.media_kinds))
        self.end_ids = end_token_ids(adapter, self.tokenizer, generation_config)
        self.replies = ReplyDecoder(
            self.tokenizer, adapter, self.end_ids, self._reply_opening(), settings.skip_special_tokens
        )
        self.prefill = self.replies.prefill
        context = getattr(adapter.config.get_text_config(), "max_position_embeddings", None)
        self._room = context - settings.max_completion_length if context else math.inf
        packable = settings.pack_max_length and settings.pack_max_length + 1
        self.episode_limit = min(filter(None, (settings.max_episode_length, context, packable)), default=2**62)
        if self._room < 1:
            message = f"max_completion_length leaves no room for a prompt in the model's {context} positions."
            raise InputError("settings-conflict", message, "Lower --max_completion_length.")

    @property
    def settings(self) -> Settings:
        return self._settings

    def encode(self, example: Example) -> Prompt:
        return self._encode(example, self._render_prompt(example), is_prompt=True)

    def encode_observation(self, example: Example, messages: Sequence[Message]) -> Prompt:
        """What the chat template puts between two replies, from the token that closes the first.

        The conversation so far is never rendered again: templates drop earlier reasoning, and a sampled text
        need not tokenise as it was sampled.
        """
        seen = replace(
            example, messages=tuple(Message(m.role, tuple(map(self._inert, m.parts))) for m in messages)
        )
        if any(media.kind == "video" for media in seen.media):
            raise example.origin.error("media-unsupported", "An observation holds a video.", "Send its frames.")
        text = self._after_a_reply(seen)
        # Templates skip a role that they do not know.
        if not text or (messages and text == self._after_a_reply(replace(seen, messages=()))):
            roles = " and ".join(dict.fromkeys(message.role for message in messages)) if text else "assistant"
            problem = f"The model's chat template leaves out {roles} messages in the middle of a conversation."
            raise example.origin.error("bad-template", problem, "Use another role, or --chat_template.")
        return self._encode(seen, text, is_prompt=False)

    def _after_a_reply(self, seen: Example) -> str:
        before = (Message("user", ("?",)), Message("assistant", (_REPLY_MARK,)))
        return self.render(replace(seen, messages=before + seen.messages)).partition(_REPLY_MARK)[2]

    def _inert(self, part: Part) -> Part:
        """An observation may quote the model, whose text must not turn into control tokens."""
        if not isinstance(part, str):
            return part
        return self._reserved.sub(lambda found: f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}", part)

    def _encode(self, example: Example, text: str, is_prompt: bool) -> Prompt:
        origin = example.origin
        originals = [load_image(media, origin) for media in example.media if media.kind == "image"]
        images = [self._fit(image) for image in originals]
        videos = self.videos_of(example)
        inputs = self._process(text, images, videos, origin, is_prompt)
        if is_prompt:
            self.check_length(example, inputs["input_ids"].shape[1])
        if example.env and "cross_attention_mask" in inputs:
            problem = "This model sees images through cross-attention, which episodes do not support."
            raise origin.error("media-unsupported", problem, "Use a model of another family.")
        media = []
        if images and self.adapter.shares_media:
            is_untiled = len(images) > 1 and self.adapter.tiles_only_single_images
            keys = [_key(image.size, image.tobytes()) + "-untiled" * is_untiled for image in originals]
            media += [
                EncodedMedia("image", *pair)
                for pair in zip(keys, self._split(inputs, images, origin), strict=True)
            ]
        if videos:
            keys = [_key(video.frames.shape, video.frames.tobytes()) for video in videos]
            kind = "image" if self.adapter.frames_are_images else "video"
            pixels = self.adapter.split_media("video", inputs) or []
            media += [EncodedMedia(kind, *pair) for pair in zip(keys, pixels, strict=True)]
        sizes = (originals[0].size, self.adapter.resized_size(self.processor, inputs)) if images else (None, None)
        return Prompt(example, inputs, tuple(media), sizes)

    def images_of(self, example: Example) -> list[Image.Image]:
        """As the processor gets them."""
        return [self._fit(load_image(media, example.origin)) for media in example.media if media.kind == "image"]

    def videos_of(self, example: Example) -> list[Video]:
        settings = self._settings
        return [
            load_video(media, example.origin, settings.video_fps, settings.video_max_frames, settings.max_pixels)
            for media in example.media
            if media.kind == "video"
        ]

    def render(self, example: Example, *, open_reply: bool = True) -> str:
        self._require_usable(example)
        return self._chat.render(example, open_reply)

    def measure(self, example: Example, sizes: Sequence[Size]) -> int:
        """The length that `encode` would give. For images, their sizes are enough to tell."""
        if any(media.kind == "video" for media in example.media):
            return len(self.encode(example))
        count = 2 if len(sizes) > 1 and self.adapter.tiles_only_single_images else 1
        costs = (self._cost(size, count, example.origin) for size in sizes)
        return self._count(self._spaced(self._render_prompt(example))) + sum(cost.tokens for cost in costs)

    def image_cost(self, size: Size, origin: Origin = PROBE) -> ImageCost:
        """As the only image of a prompt."""
        return self._cost(size, 1, origin)

    def _cost(self, size: Size, count: int, origin: Origin) -> ImageCost:
        """Of each image, in a prompt with that many."""
        if (size, count) not in self._costs:
            text = self.render(replace(probe(*[Media(b"")] * count, "?"), origin=origin))
            inputs = self._process(text, [self._fit(Image.new("RGB", size))] * count, [], origin)
            tokens = (inputs["input_ids"].shape[1] - self._count(self._spaced(text))) // count
            grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else None
            self._costs[size, count] = ImageCost(tokens, self.adapter.resized_size(self.processor, inputs), grid)
        return self._costs[size, count]

    def _spaced(self, text: str) -> str:
        if not (spacing := self.adapter.image_spacing):
            return text
        return text.replace(self.processor.boi_token, f"{spacing}{self.processor.boi_token}{spacing}")

    def _render_prompt(self, example: Example) -> str:
        """Tokenising takes 300 times a text's memory, so a long one is first counted in pieces."""
        text, (limit, cause, fix) = self.render(example), self._length_limit(example)
        tokens = 0
        for start in range(0, len(text) - _PIECE, _PIECE) if limit < math.inf else ():
            tokens += self._count(text[start : start + _PIECE]) - _TOKENS_A_CUT
            if tokens > limit:
                message = f"The prompt has {len(text):,} characters, and more than {limit} tokens ({cause})."
                raise example.origin.error("prompt-too-long", message, f"{fix}, or shorten the row.")
        return text

    def _length_limit(self, example: Example) -> tuple[float, str, str]:
        """The most tokens of a prompt, what sets that, and how to get more."""
        settings = self._settings
        packable = settings.pack_max_length and settings.pack_max_length - settings.max_completion_length + 1
        episode = example.env and settings.max_episode_length
        playable = episode - settings.max_completion_length if episode else math.inf
        return min(
            (settings.max_prompt_length or math.inf, "max_prompt_length", "Raise --max_prompt_length"),
            (self._room, "the model's positions less max_completion_length", "Lower --max_completion_length"),
            (packable or math.inf, "pack_max_length less max_completion_length", "Raise --pack_max_length"),
            (playable, "max_episode_length less max_completion_length", "Raise --max_episode_length"),
        )

    def check_length(self, example: Example, length: int) -> None:
        limit, cause, first_fix = self._length_limit(example)
        if length <= limit:
            return
        fixes = [first_fix]
        text_tokens = self._count(self.render(example))
        image_tokens = length - text_tokens
        if example.media and text_tokens < limit:
            fixes.append(self._how_to_shrink(example, int(limit) - text_tokens, image_tokens))
        message = f"The prompt has {length} tokens, {image_tokens} of them for images, over {limit} ({cause})."
        raise example.origin.error("prompt-too-long", message, ", ".join(fixes) + ", or shorten the row.")

    def reply_text(self, token_ids: Sequence[int]) -> str:
        """The reply as rewards see it, from its sampled tokens with the end token."""
        return self.replies.text(token_ids)

    def _require_usable(self, example: Example) -> None:
        for kind in {media.kind for media in example.media} - set(self.adapter.media_kinds):
            problem = f"The row has {kind} input, which is not supported for {self.adapter.config.model_type}."
            raise example.origin.error("media-unsupported", problem, "Remove the row, or use a Qwen-VL model.")
        has_video = any(media.kind == "video" for media in example.media)
        if has_video and len(example.media) > 1 and self.adapter.frames_are_images:
            problem = f"{self.adapter.config.model_type} takes a video only as the one image or video of its row."
            raise example.origin.error("media-unsupported", problem, "Split the row, or use a Qwen-VL model.")
        for placeholder in self._placeholders:
            if any(placeholder in message.text for message in example.messages):
                problem = f"The text holds {placeholder}, which this model reserves for pixels."
                raise example.origin.error("placeholder-in-text", problem, "Remove it from the text.")

    def _how_to_shrink(self, example: Example, room: int, image_tokens: int) -> str:
        if any(media.kind == "video" for media in example.media):
            return "lower --video_fps, --video_max_frames or --max_pixels"
        sample = self.image_cost((224, 224))
        if not sample.resized:
            return f"keep {room / image_tokens:.0%} of the tiles (--max_anyres_num, --processor_kwargs)"
        # The template's own placeholder is counted with the text, hence the ones.
        pixels_a_token = math.prod(sample.resized) // (sample.tokens + 1)
        return f"set --max_pixels {(room // len(example.media) + 1) * pixels_a_token}"

    def _reply_opening(self) -> str:
        opened, closed = self.render(probe("?")), self.render(probe("?"), open_reply=False)
        added = opened[len(closed) :] if opened.startswith(closed) else opened.rpartition("?")[2]
        return added or opened[-1]

    def _count(self, text: str) -> int:
        return len(self.tokenizer(text, add_special_tokens=self._lacks_start(text), verbose=False)["input_ids"])

    def _lacks_start(self, text: str) -> bool:
        start = self.tokenizer.bos_token
        return self.adapter.adds_start_token and not (start and text.startswith(start))

    def _fit(self, image: Image.Image) -> Image.Image:
        if not self.resizes_first:
            return image
        area = image.width * image.height
        target = min(max(area, self._settings.min_pixels or 0), self._settings.max_pixels or math.inf)
        scale = math.sqrt(target / area)
        return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))

    def _split(
        self, inputs: dict[str, Tensor], images: list[Image.Image], origin: Origin
    ) -> list[dict[str, Tensor]]:
        if (split := self.adapter.split_media("image", inputs)) is not None:
            return split
        text = self.render(probe(Media(b""), "?"))
        each = [inputs] if len(images) == 1 else [self._process(text, [image], [], origin) for image in images]
        return [{name: one[name] for name in self.adapter.pixel_inputs if name in one} for one in each]

    def _process(
        self, text: str, images: list[Image.Image], videos: list[Video], origin: Origin, is_start: bool = True
    ) -> dict[str, Tensor]:
        media: dict[str, Any] = {"images": [images]} if images else {}
        if videos:
            metadata = [video.metadata for video in videos]
            media |= {"videos": [v.frames for v in videos], "video_metadata": metadata, "do_sample_frames": False}
        adds_start = is_start and self._lacks_start(text)
        try:
            return dict(self.processor(text=[text], **media, add_special_tokens=adds_start, return_tensors="pt"))
        except ValueError as error:
            message = f"The model's processor rejects this row ({describe(error)})."
            raise origin.error("image-rejected", message, "Mend the image, or --processor_kwargs.") from error


def probe(*parts: Part) -> Example:
    return Example((Message("user", parts),), "", "", PROBE)


def _key(shape: tuple[int, ...], pixels: bytes) -> str:
    return f"{'x'.join(map(str, shape))}-{hashlib.sha256(pixels).hexdigest()}"
