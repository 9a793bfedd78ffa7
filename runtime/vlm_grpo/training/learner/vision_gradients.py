"""Gradients for trainable vision modules: one encoder pass per image, however many micro-batches use it."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from vlm_grpo.models.encoding import EncodedMedia
from vlm_grpo.models.families.base import Features
from vlm_grpo.models.features import FeatureStore


class VisionGradients:
    """Collects the gradients of stored image features. `finish` backpropagates them through the encoder.

    As a result, the activations of the encoder and of the language model are never in memory together.
    """

    def __init__(self, store: FeatureStore, backward: Callable[[Callable[[], Tensor]], None]) -> None:
        self._store, self._backward = store, backward
        self._open: dict[str, tuple[EncodedMedia, Features]] = {}

    def features(self, media: EncodedMedia) -> Features:
        if media.key not in self._open:
            leaves = tuple(tensor.detach().float().requires_grad_() for tensor in self._store.get(media))
            self._open[media.key] = (media, leaves)
        return self._open[media.key][1]

    def finish(self, still_needed: Collection[str]) -> None:
        for key in [key for key in self._open if key not in still_needed]:
            self._backward(partial(self._surrogate, *self._open.pop(key)))

    def _surrogate(self, media: EncodedMedia, leaves: Features) -> Tensor:
        """A scalar whose gradient with respect to the encoder's outputs is the gradient collected in `leaves`."""
        pairs = zip(self._store.encode(media), leaves, strict=True)
        return torch.stack(
            [(output * (0 if leaf.grad is None else leaf.grad)).sum() for output, leaf in pairs]
        ).sum()
