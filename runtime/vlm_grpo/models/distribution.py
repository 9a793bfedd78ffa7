"""The policy's distribution over the next token. Sampler, learner and reference all take it from here."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.findings import InputError
from vlm_grpo.models.encoding import Encoder


@dataclass(frozen=True)
class TokenDistribution:
    temperature: float
    placeholder_ids: tuple[int, ...]
    end_ids: tuple[int, ...]
    min_length: int = 0

    def logprobs(self, logits: Tensor, reply_positions: Tensor) -> Tensor:
        """fp32 log-probabilities, from logits [tokens, vocabulary] and each token's place in its reply."""
        scaled = logits.float() / self.temperature
        scaled[:, self.placeholder_ids] = -torch.inf
        if self.min_length:
            too_early = (reply_positions < self.min_length)[:, None]
            scaled[:, self.end_ids] = scaled[:, self.end_ids].masked_fill(too_early, -torch.inf)
        return scaled.log_softmax(dim=-1)


def end_token_ids(model: Any, encoder: Encoder) -> tuple[int, ...]:
    """Every token that any of the model's files calls an end."""
    vocabulary = encoder.tokenizer.get_added_vocab()
    ids = {vocabulary[token] for token in encoder.adapter.turn_end_tokens if token in vocabulary}
    for holder in (model.generation_config, model.config, model.config.get_text_config(), encoder.tokenizer):
        declared = getattr(holder, "eos_token_id", None)
        ids.update([] if declared is None else [declared] if isinstance(declared, int) else declared)
    # A config's default can lie outside a model's real vocabulary.
    ids = {token for token in ids if 0 <= token < model.config.get_text_config().vocab_size}
    if not ids:
        fix = "Set eos_token_id in its generation_config.json."
        raise InputError("model-unreadable", "The model names no end token.", fix, model.name_or_path)
    return tuple(sorted(ids))
