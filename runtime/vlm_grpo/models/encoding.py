"""The one way from an example to tokens and pixels. Preflight, rollout, training and evaluation all use it."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.example import Example, Media, Message, Origin
from vlm_grpo.data.images import load_image
from vlm_grpo.findings import InputError, describe
from vlm_grpo.models.adapter import Adapter

_REPLY_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_PROBE = Origin("<probe>", 0)


@dataclass(frozen=True)
class EncodedMedia:
    kind: str
    key: str  # equal for equal pixels
    inputs: dict[str, Tensor]
    size: tuple[int, int]  # the original's width and height


@dataclass(frozen=True)
class Prompt:
    example: Example
    inputs: dict[str, Tensor]  # everything the processor returned, for a batch of one
    media: tuple[EncodedMedia, ...]

    @property
    def token_ids(self) -> Tensor:
        return self.inputs["input_ids"][0]

    def __len__(self) -> int:
        return len(self.token_ids)


class Encoder:
    def __init__(self, settings: Settings, adapter: Adapter, processor: Any) -> None:
        self.adapter = adapter
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._settings = settings
        limits = (settings.min_pixels, settings.max_pixels)
        self.resizes_first = any(limits) and not adapter.limit_pixels(processor, *limits)
        self._placeholders = self.tokenizer.convert_ids_to_tokens(sorted(adapter.placeholder_ids()))
        special = {
            id_: token.content for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        self._hidden_ids = {id_ for id_, text in special.items() if text not in _REPLY_TAGS}
        self._tokens_by_size: dict[tuple[int, int], int] = {}
        self.prefill, self._starts_mid_line = self._inspect_reply_start()
        context = getattr(adapter.config.get_text_config(), "max_position_embeddings", None)
        self._room = context - settings.max_completion_length if context else math.inf
        if self._room < 1:
            message = f"max_completion_length leaves no room for a prompt in the model's {context} positions."
            raise InputError("settings-conflict", message, "Lower --max_completion_length.")

    def encode(self, example: Example) -> Prompt:
        originals = [load_image(media, example.origin) for media in example.media]
        images = [self._fit(image) for image in originals]
        inputs = self._process(self.render(example), images, example.origin)
        self.check_length(example, inputs["input_ids"].shape[1])
        if not images:
            return Prompt(example, inputs, ())
        pixels = self.adapter.split_images(self.processor, inputs, images)
        media = [EncodedMedia("image", _key(i), p, i.size) for i, p in zip(originals, pixels, strict=True)]
        return Prompt(example, inputs, tuple(media))

    def render(self, example: Example, *, open_reply: bool = True) -> str:
        for message in example.messages:
            for placeholder in filter(None, self._placeholders):
                if placeholder in message.text:
                    problem = f"The text holds {placeholder}, which this model reserves for pixels."
                    raise example.origin.error("placeholder-in-text", problem, "Remove it from the text.")
        try:
            return self.processor.apply_chat_template(
                example.chat(),
                tokenize=False,
                add_generation_prompt=open_reply,
                **self._settings.chat_template_kwargs,
            )
        except TemplateError as error:
            problem = f"The model's chat template rejects this row ({describe(error)})."
            raise example.origin.error("bad-row", problem, "Use the roles and order that it expects.") from error

    def measure(self, example: Example, sizes: Sequence[tuple[int, int]]) -> int:
        """The length that `encode` would give, from the sizes of the images alone."""
        return self._count(self.render(example)) + sum(self._image_tokens(size, example.origin) for size in sizes)

    def check_fits(self, example: Example, sizes: Sequence[tuple[int, int]]) -> None:
        self.check_length(example, self.measure(example, sizes))

    def check_length(self, example: Example, length: int) -> None:
        asked = self._settings.max_prompt_length or math.inf
        limit = min(asked, self._room)
        if length <= limit:
            return
        cause = "max_prompt_length" if limit == asked else "the model's positions less max_completion_length"
        fixes = ["Raise --max_prompt_length" if limit == asked else "Lower --max_completion_length"]
        text_tokens = self._count(self.render(example))
        image_tokens = length - text_tokens
        if example.media and text_tokens < limit:
            share = (limit - text_tokens) / image_tokens
            fixes.append(f"shrink the images to {share:.0%} of their tokens (--max_pixels, --processor_kwargs)")
        message = f"The prompt has {length} tokens, {image_tokens} of them for images, over {limit} ({cause})."
        raise example.origin.error("prompt-too-long", message, ", ".join(fixes) + ", or shorten the row.")

    def reply_text(self, token_ids: Sequence[int]) -> str:
        """The reply as rewards see it, with the part that the chat template pre-filled."""
        visible = [token for token in token_ids if token not in self._hidden_ids]
        text = self.tokenizer.decode(visible, clean_up_tokenization_spaces=False)
        # After "Assistant:" the model writes the separating space itself.
        return self.prefill + (text.removeprefix(" ") if self._starts_mid_line else text)

    def _inspect_reply_start(self) -> tuple[str, bool]:
        probe = _probe("?")
        opened, closed = self.render(probe), self.render(probe, open_reply=False)
        opening = opened[len(closed) :] if opened.startswith(closed) else opened.rpartition("?")[2]
        prefill = opening[opening.index("<think>") :] if "<think>" in opening else ""
        return prefill, not prefill and not opened[-1].isspace()

    def _count(self, text: str) -> int:
        return len(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _image_tokens(self, size: tuple[int, int], origin: Origin) -> int:
        if size not in self._tokens_by_size:
            text = self.render(_probe(Media(b""), "?"))
            encoded = self._process(text, [self._fit(Image.new("RGB", size))], origin)
            self._tokens_by_size[size] = encoded["input_ids"].shape[1] - self._count(text)
        return self._tokens_by_size[size]

    def _fit(self, image: Image.Image) -> Image.Image:
        if not self.resizes_first:
            return image
        area = image.width * image.height
        target = min(max(area, self._settings.min_pixels or 0), self._settings.max_pixels or math.inf)
        scale = math.sqrt(target / area)
        return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))

    def _process(self, text: str, images: list[Image.Image], origin: Origin) -> dict[str, Tensor]:
        pictures = {"images": [images]} if images else {}
        try:
            return dict(self.processor(text=[text], **pictures, add_special_tokens=False, return_tensors="pt"))
        except ValueError as error:
            message = f"The model's processor rejects this row ({describe(error)})."
            raise origin.error("image-rejected", message, "Mend the image, or --processor_kwargs.") from error


def _probe(*parts: str | Media) -> Example:
    return Example((Message("user", parts),), "", "", _PROBE)


def _key(image: Image.Image) -> str:
    return f"{image.width}x{image.height}-{hashlib.sha256(image.tobytes()).hexdigest()}"
