"""Held-out rows that are training rows too, judged by content. No torch."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence

import numpy as np

from vlm_grpo.core.findings import Finding
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example

# The digest of a row whose environment chooses the task at random. Such a row never counts as a duplicate.
RANDOM_STATE = 0
_NOT_OF_THE_STATE = ("env_class", "data_source")


def row_text(example: Example) -> str | None:
    """The row's question, without templates or the system message.

    The label of a single-turn row is left out, because one label can be spelled in many ways.
    """
    last = max(index for index, message in enumerate(example.messages) if message.role == "user")
    texts = [message.text for message in example.messages[:last] if message.role != "system"]
    texts.append(example.question)
    if example.env:  # such rows may share one prompt and differ only in what the environment reads
        state = {name: value for name, value in example.columns.items() if name not in _NOT_OF_THE_STATE}
        if not (state or example.answer or example.media):
            return None
        texts += [example.answer, json.dumps(state.get("seed") if example.media else state, default=repr)]
    return "\n".join(" ".join(unicodedata.normalize("NFC", text).split()) for text in texts)


def row_digest(example: Example, media_digests: Sequence[bytes]) -> int:
    if (text := row_text(example)) is None:
        return RANDOM_STATE
    content = b"\0".join([text.encode(errors="surrogatepass"), *media_digests])
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big")


def overlap_findings(training: Dataset, held_out: Dataset, fix: str) -> list[Finding]:
    """Returns no findings unless both datasets have been scanned, because the scan computes the digests."""
    if training.digests is None or held_out.digests is None:
        return []
    shared = np.flatnonzero(np.isin(held_out.digests, training.digests) & (held_out.digests != RANDOM_STATE))
    if not len(shared):
        return []
    duplicate = int(np.argmax(training.digests == held_out.digests[shared[0]]))
    message = (
        f"{len(shared):,} of {len(held_out):,} held-out rows have the question and images of a training row, "
        "so their scores overestimate the model. "
        f"This row duplicates the training row at {training.origin(duplicate)}."
    )
    return [held_out.origin(int(shared[0])).warning("held-out-overlap", message, fix)]
