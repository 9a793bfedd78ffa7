"""Gradients for trainable vision modules: each image is encoded once, however many micro-batches use it."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from vlm_grpo.models.encoding import EncodedMedia
from vlm_grpo.models.families.base import Features
from vlm_grpo.models.media_batches import patches_like_tokens
from vlm_grpo.models.policy import Policy
from vlm_grpo.training.learner.vision_passes import plan_shares


class VisionGradients:
    """Collects the gradients of stored image features, and sends them through the encoder at the end of an update.

    As a result, the activations of the encoder and of the language model are never in memory together, and
    several images can share a pass.
    """

    def __init__(self, policy: Policy, dummy_media: Callable[[], EncodedMedia]) -> None:
        self._policy, self._store, self._team = policy, policy.features, policy.team
        self._dummy_media = dummy_media
        self._open: dict[str, tuple[EncodedMedia, Features]] = {}
        self._closed: list[EncodedMedia] = []
        self._gradients: dict[str, Features] = {}  # of the closed images, on the host
        self._most_tokens = 0

    def features(self, media: EncodedMedia) -> Features:
        if media.key not in self._open:
            leaves = tuple(tensor.detach().float().requires_grad_() for tensor in self._store.get(media))
            self._open[media.key] = (media, leaves)
        return self._open[media.key][1]

    def end_micro_batch(self, tokens: int, still_needed: Collection[str]) -> None:
        self._most_tokens = max(self._most_tokens, tokens // (self._team.size if self._team else 1))
        for key in [key for key in self._open if key not in still_needed]:
            media, leaves = self._open.pop(key)
            self._closed.append(media)
            gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
            if self._team:  # each rank has the gradients of the image's tokens in its slice
                gradients = list(map(self._team.add_up, gradients))
            # Autograd would round each gradient to the dtype of the encoder's output anyway.
            pairs = zip(self._store.get(media), gradients, strict=True)
            self._gradients[key] = tuple(gradient.to(output.dtype).cpu() for output, gradient in pairs)

    def losses(self) -> list[Callable[[], Tensor]]:
        """One loss per vision pass. Images share a pass only up to the memory of the largest micro-batch."""
        max_patches = min(self._store.max_patches, patches_like_tokens(self._policy.family, self._most_tokens))
        passes = plan_shares(self._policy, self._closed, max_patches)
        return [partial(self._surrogate, shares[self._team.rank if self._team else 0]) for shares in passes]

    def _surrogate(self, media: Sequence[EncodedMedia]) -> Tensor:
        """A scalar whose gradient with respect to the encoder's outputs is the collected gradient."""
        if not media:
            return torch.stack([one.float().sum() for one in self._store.encode(self._dummy_media())]).sum() * 0
        products = [
            (output * gradient.to(output.device)).sum(dtype=torch.float32)
            for one, outputs in zip(media, self._store.encode_together(media), strict=True)
            for output, gradient in zip(outputs, self._gradients.pop(one.key), strict=True)
        ]
        return torch.stack(products).sum()
