"""Encodes an example as tokens and pixels. Preflight, rollout, training and evaluation all use this module."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from PIL import Image
from torch import Tensor

from vlm_grpo.config.components import EncoderConfig
from vlm_grpo.core.findings import InputError, describe
from vlm_grpo.data.example import Example, Media, Message, Origin, Part
from vlm_grpo.data.images import load_image
from vlm_grpo.data.videos import Video, load_video
from vlm_grpo.models.chat import ChatRenderer
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.replies import REPLY_TAGS, ReplyDecoder, end_token_ids

Size = tuple[int, int]

_REPLY_MARK = "zqREPLYqz"
_CHUNK = 2**16  # characters
_TOKENS_PER_CUT = 256  # an upper bound on the tokens added by cutting a word or a special token
PROBE = Origin("<generated>", 0)


@dataclass(frozen=True)
class EncodedMedia:
    kind: str
    key: str  # identical pixels have the same key
    inputs: dict[str, Tensor]


@dataclass(frozen=True)
class Prompt:
    example: Example
    inputs: dict[str, Tensor]  # everything the processor returned, for a batch of one
    media: tuple[EncodedMedia, ...]
    # The first image's original size, and its size as the model sees it. Boxes refer to the first image.
    first_image_sizes: tuple[Size | None, Size | None] = (None, None)
    # The observations of the episodes that start with this prompt. Each distinct observation is encoded once.
    observations: dict[tuple[Message, ...], "Prompt"] = field(default_factory=dict)

    @property
    def token_ids(self) -> Tensor:
        return self.inputs["input_ids"][0]

    def __len__(self) -> int:
        return len(self.token_ids)

    def without_tensors(self) -> "Prompt":
        """A copy without tensors, for a group that is kept only to be counted or logged."""
        return replace(self, inputs={}, media=(), observations={})


# A part of an episode after its prompt: sampled tokens, or an observation.
EpisodePart = Sequence[int] | Prompt


@dataclass(frozen=True)
class ImageCost:
    tokens: int
    resized: Size | None
    grid: list[int] | None  # image_grid_thw, which VLM-R1's reward files read


class Encoder:
    def __init__(
        self, config: EncoderConfig, family: ModelFamily, processor: Any, generation_config: Any = None
    ) -> None:
        self.family = family
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._config = config
        limits = (config.min_pixels, config.max_pixels)
        self.resizes_first = any(limits) and not family.limit_pixels(processor, *limits)
        names = self.tokenizer.convert_ids_to_tokens(sorted(family.placeholder_ids()))
        self._placeholders = set(filter(None, [*names, getattr(processor, "image_token", None)]))
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        reserved = sorted((special - {*REPLY_TAGS}) | self._placeholders)
        self._reserved = re.compile("|".join(map(re.escape, reserved)) or "(?!)")
        self._costs: dict[tuple[Size, int], ImageCost] = {}
        self._chat = ChatRenderer(processor, config, bool(family.media_kinds))
        self.end_ids = end_token_ids(family, self.tokenizer, generation_config)
        self.replies = ReplyDecoder(
            self.tokenizer, family, self.end_ids, self._reply_opening(), config.skip_special_tokens
        )
        self.prefill = self.replies.prefill
        context = getattr(family.config.get_text_config(), "max_position_embeddings", None)
        self._room = context - config.max_completion_length if context else math.inf
        packable = config.pack_max_length and config.pack_max_length + 1
        self.episode_limit = min(filter(None, (config.max_episode_length, context, packable)), default=2**62)
        if self._room < 1:
            message = f"max_completion_length leaves no room for a prompt in the model's {context} positions."
            raise InputError("settings-conflict", message, "Lower --max_completion_length.")

    @property
    def config(self) -> EncoderConfig:
        return self._config

    def encode(self, example: Example) -> Prompt:
        return self._encode(example, self._render_prompt(example), is_prompt=True)

    def encode_observation(self, example: Example, messages: Sequence[Message]) -> Prompt:
        """Encodes the text that the chat template puts between two replies.

        The text starts with the token that closes the first reply. The earlier conversation is never rendered
        again, for two reasons: templates drop earlier reasoning, and tokenising a sampled text may not return the
        sampled tokens.
        """
        observation = replace(
            example, messages=tuple(Message(m.role, tuple(map(self._escape, m.parts))) for m in messages)
        )
        if any(media.kind == "video" for media in observation.media):
            raise example.origin.error(
                "media-unsupported", "An observation contains a video.", "Return its frames as images."
            )
        text = self._text_after_reply(observation)
        # Templates skip a role that they do not know.
        if not text or (messages and text == self._text_after_reply(replace(observation, messages=()))):
            roles = " and ".join(dict.fromkeys(message.role for message in messages)) if text else "assistant"
            problem = f"The model's chat template leaves out {roles} messages in the middle of a conversation."
            raise example.origin.error("bad-template", problem, "Use another role, or set --chat_template.")
        return self._encode(observation, text, is_prompt=False)

    def _text_after_reply(self, observation: Example) -> str:
        before = (Message("user", ("?",)), Message("assistant", (_REPLY_MARK,)))
        return self.render(replace(observation, messages=before + observation.messages)).partition(_REPLY_MARK)[2]

    def _escape(self, part: Part) -> Part:
        """Escapes special tokens.

        An observation may quote the model's reply, and that text must not become control tokens.
        """
        if not isinstance(part, str):
            return part
        return self._reserved.sub(lambda found: f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}", part)

    def _encode(self, example: Example, text: str, is_prompt: bool) -> Prompt:
        origin = example.origin
        originals = [load_image(media, origin) for media in example.media if media.kind == "image"]
        images = [self._resize(image) for image in originals]
        videos = self.videos_of(example)
        inputs = self._process(text, images, videos, origin, is_prompt)
        if is_prompt:
            self.check_length(example, inputs["input_ids"].shape[1])
        if example.env and "cross_attention_mask" in inputs:
            problem = "This model sees images through cross-attention, which episodes do not support."
            raise origin.error("media-unsupported", problem, "Use a model of another family.")
        media = []
        if images and self.family.shares_media:
            is_untiled = len(images) > 1 and self.family.tiles_only_single_images
            keys = [_key(image.size, image.tobytes()) + "-untiled" * is_untiled for image in originals]
            media += [
                EncodedMedia("image", *pair)
                for pair in zip(keys, self._split(inputs, images, origin), strict=True)
            ]
        if videos:
            keys = [_key(video.frames.shape, video.frames.tobytes()) for video in videos]
            kind = "image" if self.family.frames_are_images else "video"
            pixels = self.family.split_media("video", inputs) or []
            media += [EncodedMedia(kind, *pair) for pair in zip(keys, pixels, strict=True)]
        sizes = (originals[0].size, self.family.resized_size(self.processor, inputs)) if images else (None, None)
        return Prompt(example, inputs, tuple(media), sizes)

    def images_of(self, example: Example) -> list[Image.Image]:
        """The example's images, as they are passed to the processor."""
        return [
            self._resize(load_image(media, example.origin)) for media in example.media if media.kind == "image"
        ]

    def videos_of(self, example: Example) -> list[Video]:
        config = self._config
        return [
            load_video(media, example.origin, config.video_fps, config.video_max_frames, config.max_pixels)
            for media in example.media
            if media.kind == "video"
        ]

    def render(self, example: Example, *, open_reply: bool = True) -> str:
        self._require_usable(example)
        return self._chat.render(example, open_reply)

    def measure(self, example: Example, sizes: Sequence[Size]) -> int:
        """The number of tokens that `encode` would return. For images, only their sizes are needed."""
        if any(media.kind == "video" for media in example.media):
            return len(self.encode(example))
        count = 2 if len(sizes) > 1 and self.family.tiles_only_single_images else 1
        costs = (self._cost(size, count, example.origin) for size in sizes)
        text_tokens = self._count_tokens(self._with_image_spacing(self._render_prompt(example)))
        return text_tokens + sum(cost.tokens for cost in costs)

    def image_cost(self, size: Size, origin: Origin = PROBE) -> ImageCost:
        """The cost of an image that is the only image of its prompt."""
        return self._cost(size, 1, origin)

    def _cost(self, size: Size, count: int, origin: Origin) -> ImageCost:
        """The cost of each image, in a prompt with `count` images of this size."""
        if (size, count) not in self._costs:
            text = self.render(replace(probe(*[Media(b"")] * count, "?"), origin=origin))
            inputs = self._process(text, [self._resize(Image.new("RGB", size))] * count, [], origin)
            tokens = (inputs["input_ids"].shape[1] - self._count_tokens(self._with_image_spacing(text))) // count
            grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else None
            self._costs[size, count] = ImageCost(tokens, self.family.resized_size(self.processor, inputs), grid)
        return self._costs[size, count]

    def _with_image_spacing(self, text: str) -> str:
        if not (spacing := self.family.image_spacing):
            return text
        return text.replace(self.processor.boi_token, f"{spacing}{self.processor.boi_token}{spacing}")

    def _render_prompt(self, example: Example) -> str:
        """Renders the prompt, and rejects it early if it is far too long.

        Tokenising takes 300 times the memory of the text, so the tokens of a long text are first counted in
        chunks.
        """
        text, (limit, cause, fix) = self.render(example), self._length_limit(example)
        tokens = 0
        for start in range(0, len(text) - _CHUNK, _CHUNK) if limit < math.inf else ():
            tokens += self._count_tokens(text[start : start + _CHUNK]) - _TOKENS_PER_CUT
            if tokens > limit:
                message = f"The prompt has {len(text):,} characters, and more than {limit} tokens ({cause})."
                raise example.origin.error("prompt-too-long", message, f"{fix}, or shorten the row.")
        return text

    def _length_limit(self, example: Example) -> tuple[float, str, str]:
        """The maximum number of prompt tokens, the setting that determines it, and how to raise it."""
        config = self._config
        packable = config.pack_max_length and config.pack_max_length - config.max_completion_length + 1
        episode = example.env and config.max_episode_length
        episode_room = episode - config.max_completion_length if episode else math.inf
        return min(
            (config.max_prompt_length or math.inf, "max_prompt_length", "Raise --max_prompt_length"),
            (self._room, "the model's context minus max_completion_length", "Lower --max_completion_length"),
            (packable or math.inf, "pack_max_length minus max_completion_length", "Raise --pack_max_length"),
            (episode_room, "max_episode_length minus max_completion_length", "Raise --max_episode_length"),
        )

    def check_length(self, example: Example, length: int) -> None:
        limit, cause, first_fix = self._length_limit(example)
        if length <= limit:
            return
        fixes = [first_fix]
        text_tokens = self._count_tokens(self.render(example))
        image_tokens = length - text_tokens
        if example.media and text_tokens < limit:
            fixes.append(self._how_to_shrink(example, int(limit) - text_tokens, image_tokens))
        message = (
            f"The prompt has {length} tokens, {image_tokens} of them for images. The limit is {limit} ({cause})."
        )
        raise example.origin.error("prompt-too-long", message, ", ".join(fixes) + ", or shorten the row.")

    def reply_text(self, token_ids: Sequence[int]) -> str:
        """The reply text that rewards receive. `token_ids` are the sampled tokens, including the end token."""
        return self.replies.text(token_ids)

    def reply_tokens(self, text: str) -> list[int]:
        """The inverse of `reply_text`: the tokens of a complete reply, including the end token."""
        gap, closing = self._around_reply
        tokens = self.replies.body_tokens(text, after_space=gap == " ")
        if tokens and tokens[-1] in self.replies.endings:
            return tokens
        written = self.tokenizer(closing, add_special_tokens=False)["input_ids"]
        ends = [token for token in (*written, self.tokenizer.eos_token_id) if token in self.end_ids]
        return [*tokens, (ends or self.end_ids)[0]]

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        """What the chat template writes between a prompt and a reply, and after the reply."""
        turns = (Message("user", ("?",)), Message("assistant", (_REPLY_MARK,)), Message("user", ("?",)))
        before, _, after = self.render(replace(probe("?"), messages=turns)).partition(_REPLY_MARK)
        return before.removeprefix(self.render(probe("?"))), after

    def _require_usable(self, example: Example) -> None:
        for kind in {media.kind for media in example.media} - set(self.family.media_kinds):
            problem = f"The row has {kind} input, which is not supported for {self.family.config.model_type}."
            raise example.origin.error("media-unsupported", problem, "Remove the row, or use a Qwen-VL model.")
        has_video = any(media.kind == "video" for media in example.media)
        if has_video and len(example.media) > 1 and self.family.frames_are_images:
            problem = f"For {self.family.config.model_type}, a row with a video must have no other video or image."
            raise example.origin.error("media-unsupported", problem, "Split the row, or use a Qwen-VL model.")
        for placeholder in self._placeholders:
            if any(placeholder in message.text for message in example.messages):
                problem = f"The text contains {placeholder}, which this model reserves as a placeholder for media."
                raise example.origin.error("placeholder-in-text", problem, "Remove it from the text.")

    def _how_to_shrink(self, example: Example, room: int, image_tokens: int) -> str:
        if any(media.kind == "video" for media in example.media):
            return "lower --video_fps, --video_max_frames or --max_pixels"
        sample = self.image_cost((224, 224))
        if not sample.resized:
            return f"keep {room / image_tokens:.0%} of the tiles (--max_anyres_num, --processor_kwargs)"
        # The template's own placeholder token is counted as text, so both formulas add 1.
        pixels_per_token = math.prod(sample.resized) // (sample.tokens + 1)
        return f"set --max_pixels {(room // len(example.media) + 1) * pixels_per_token}"

    def _reply_opening(self) -> str:
        opened, closed = self.render(probe("?")), self.render(probe("?"), open_reply=False)
        added = opened[len(closed) :] if opened.startswith(closed) else opened.rpartition("?")[2]
        return added or opened[-1]

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer(text, add_special_tokens=self._lacks_start(text), verbose=False)["input_ids"])

    def _lacks_start(self, text: str) -> bool:
        start = self.tokenizer.bos_token
        return self.family.adds_start_token and not (start and text.startswith(start))

    def _resize(self, image: Image.Image) -> Image.Image:
        if not self.resizes_first:
            return image
        area = image.width * image.height
        target = min(max(area, self._config.min_pixels or 0), self._config.max_pixels or math.inf)
        scale = math.sqrt(target / area)
        return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))

    def _split(
        self, inputs: dict[str, Tensor], images: list[Image.Image], origin: Origin
    ) -> list[dict[str, Tensor]]:
        if (split := self.family.split_media("image", inputs)) is not None:
            return split
        text = self.render(probe(Media(b""), "?"))
        each = [inputs] if len(images) == 1 else [self._process(text, [image], [], origin) for image in images]
        return [{name: one[name] for name in self.family.pixel_inputs if name in one} for one in each]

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
            raise origin.error(
                "image-rejected", message, "Fix the image, or change --processor_kwargs."
            ) from error


def probe(*parts: Part) -> Example:
    return Example((Message("user", parts),), "", "", PROBE)


def _key(shape: tuple[int, ...], pixels: bytes) -> str:
    return f"{'x'.join(map(str, shape))}-{hashlib.sha256(pixels).hexdigest()}"
