"""Gradients for trainable vision, at one encoder pass an image however many micro-batches use it."""

from collections.abc import Collection

import torch

from vlm_grpo.models.adapter import Features
from vlm_grpo.models.encoding import EncodedMedia
from vlm_grpo.models.features import FeatureStore


class VisionGradients:
    """The language model differentiates with respect to stored features; `finish` carries that into the encoder.

    The encoder's activations and the language model's are then never in memory together.
    """

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self._open: dict[str, tuple[EncodedMedia, Features]] = {}

    def features(self, media: EncodedMedia) -> Features:
        if media.key not in self._open:
            leaves = tuple(tensor.detach().float().requires_grad_() for tensor in self._store.get(media))
            self._open[media.key] = (media, leaves)
        return self._open[media.key][1]

    def finish(self, still_needed: Collection[str]) -> None:
        for key in [key for key in self._open if key not in still_needed]:
            media, leaves = self._open.pop(key)
            pairs = [
                (output, leaf.grad.to(output.dtype))
                for output, leaf in zip(self._store.encode(media), leaves, strict=True)
                if output.requires_grad and leaf.grad is not None
            ]
            torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
