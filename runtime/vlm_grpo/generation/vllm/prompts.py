"""Converts the learner's tokens (many per image) to vLLM's input (one placeholder per image)."""

from collections.abc import Sequence

from PIL import Image

from vlm_grpo.data.example import Media
from vlm_grpo.models.encoding import Encoder, Prompt, Size, probe


class Placeholders:
    """The conversion is verified later: vLLM's expansion of the result must equal the learner's tokens."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._by_size: dict[Size, tuple[int, list[int]]] = {}

    def in_prompt(self, prompt: Prompt) -> list[int]:
        expanded = prompt.token_ids.tolist()
        if not prompt.example.media:
            return expanded
        tokens = self._tokens(self._encoder.render(prompt.example))
        start = self._encoder.tokenizer.bos_token_id
        return [start, *tokens] if expanded[0] == start != tokens[0] else tokens

    def in_history(self, history: Sequence[int], images: Sequence[Image.Image]) -> list[int]:
        """Sampled tokens must not be decoded and tokenised again, so each image's tokens are replaced in place."""
        if self._encoder.family.image_spacing:
            return self._without_spaced_images(history)
        tokens, start = list(history), 0
        for image in images:
            placeholder, expansion = self._expansion(image.size)
            for index in range(start, len(tokens)):
                if tokens[index] == expansion[0] and tokens[index : index + len(expansion)] == expansion:
                    tokens[index : index + len(expansion)], start = [placeholder], index + 1
                    break
        return tokens

    def _without_spaced_images(self, history: Sequence[int]) -> list[int]:
        """Gemma 3's line breaks around an image share a token with those of the template and the row."""
        tokenizer, spacing = self._encoder.tokenizer, self._encoder.family.image_spacing
        tokens, image = list(history), tokenizer.image_token_id
        # An image is found by its own tokens, which are never sampled. Its start and end markers may be.
        while image in tokens:
            first = tokens.index(image)
            end = tokens.index(tokenizer.eoi_token_id, first)
            before, after = (tokenizer.decode(tokens[place]) for place in (first - 2, end + 1))
            text = f"{before.removesuffix(spacing)}{tokenizer.boi_token}{after.removeprefix(spacing)}"
            tokens[first - 2 : end + 2] = self._tokens(text)
        return tokens

    def _expansion(self, size: Size) -> tuple[int, list[int]]:
        """The chat template's placeholder token, and the tokens that replace it for an image of this size."""
        if size not in self._by_size:
            text = self._encoder.render(probe(Media(b""), "?"))
            short = self._tokens(text)
            inputs = self._encoder.processor(
                text=[text], images=[[Image.new("RGB", size)]], add_special_tokens=False
            )
            long = [int(token) for token in inputs["input_ids"][0]]
            added = len(long) - len(short)
            index = next(i for i in range(len(short)) if short[i + 1 :] == long[i + 1 + added :])
            self._by_size[size] = short[index], long[index : index + 1 + added]
        return self._by_size[size]

    def _tokens(self, text: str) -> list[int]:
        return self._encoder.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
