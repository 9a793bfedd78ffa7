"""Where a reply ends, and the text that rewards see. Every sampler and `check` use these rules."""

from collections.abc import Sequence
from typing import Any

from vlm_grpo.core.findings import InputError
from vlm_grpo.models.families.base import ModelFamily

REPLY_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def end_token_ids(family: ModelFamily, tokenizer: Any, generation_config: Any) -> tuple[int, ...]:
    """Every token that any of the model's files declares as an end token."""
    vocabulary, text_config = tokenizer.get_added_vocab(), family.config.get_text_config()
    ids = {vocabulary[token] for token in family.turn_end_tokens if token in vocabulary}
    for holder in (generation_config, family.config, text_config, tokenizer):
        declared = getattr(holder, "eos_token_id", None)
        ids.update([] if declared is None else [declared] if isinstance(declared, int) else declared)
    # A config's default can lie outside a model's real vocabulary.
    ids = {token for token in ids if 0 <= token < text_config.vocab_size}
    if not ids:
        fix = "Set eos_token_id in its generation_config.json."
        raise InputError(
            "model-unreadable", "The model's files declare no end token.", fix, family.config.name_or_path
        )
    return tuple(sorted(ids))


class ReplyDecoder:
    def __init__(
        self, tokenizer: Any, family: ModelFamily, end_ids: Sequence[int], opening: str, skip_special_tokens: bool
    ) -> None:
        """`opening` is what the chat template writes to start a reply."""
        self._tokenizer, self._aliases, self._end_ids = tokenizer, family.reply_tag_aliases, frozenset(end_ids)
        added = tokenizer.added_tokens_decoder
        shown = (*REPLY_TAGS, *self._aliases, *family.answer_markers)
        tags = {id_ for id_, token in added.items() if token.content in shown}
        special = {id_ for id_, token in added.items() if token.special} - tags
        self._hidden_ids = special if skip_special_tokens else set()
        # An end token that closes a tag is part of the reply: GLM-4.1V stops at </answer>.
        closing = {id_ for id_, token in added.items() if token.content.startswith("</") and not token.special}
        self._dropped_end_ids = self._end_ids - tags - (closing - {tokenizer.eos_token_id})
        self.endings = {id_: added[id_].content for id_ in sorted(self._end_ids - self._dropped_end_ids)}
        opening = self._with_usual_tags(opening)
        self.prefill = opening[opening.index("<think>") :] if "<think>" in opening else ""
        self._starts_mid_line = not self.prefill and not opening[-1:].isspace()

    def text(self, token_ids: Sequence[int]) -> str:
        """Decodes a reply's sampled tokens, which include its end token, and prepends the template's prefill."""
        if len(token_ids) and token_ids[-1] in self._dropped_end_ids:
            token_ids = token_ids[:-1]
        visible = [token for token in token_ids if token not in self._hidden_ids]
        text = self._with_usual_tags(self._tokenizer.decode(visible, clean_up_tokenization_spaces=False))
        # After "Assistant:" the model writes the separating space itself.
        return self.prefill + (text.removeprefix(" ") if self._starts_mid_line else text)

    def tokens(self, text: str) -> list[int]:
        """The tokens that the model would have to sample to produce this reply text."""
        if self.prefill and text.startswith("<think>"):
            text = text.partition("</think>")[2] if "</think>" in self.prefill else text.removeprefix("<think>")
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def body_tokens(self, text: str, after_space: bool) -> list[int]:
        """Like `tokens`, but spelled as the model itself would: with its own tags, and after the prefill.

        `after_space` says that the chat template puts a space before a reply, which the model must then write.
        """
        if self.prefill and not text.startswith("<think>"):
            text = f"{self.prefill}{'' if '</think>' in self.prefill else '</think>'}{text}"
        if text.startswith(self.prefill):
            text = text.removeprefix(self.prefill)
        else:
            text = text.partition("</think>")[2] if "</think>" in self.prefill else text.removeprefix("<think>")
        for own, usual in self._aliases.items():
            text = text.replace(usual, own)
        # A SentencePiece tokenizer adds that space by itself.
        adds_space = self._tokenizer.tokenize("a")[0].startswith("\N{LOWER ONE EIGHTH BLOCK}")
        text = f" {text}" if after_space and not adds_space else text
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def stopped(self, token_ids: list[int]) -> list[int]:
        """The tokens up to and including the first end token, which is where a sampler would stop."""
        end = next((index for index, token in enumerate(token_ids) if token in self._end_ids), len(token_ids))
        return token_ids[: end + 1]

    def _with_usual_tags(self, text: str) -> str:
        for own, usual in self._aliases.items():
            text = text.replace(own, usual)
        return text
