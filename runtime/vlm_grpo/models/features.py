"""Caches vision features, so that each distinct image is encoded once per version of the weights."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from vlm_grpo.models.encoding import EncodedMedia
from vlm_grpo.models.families.base import Features, MediaSize
from vlm_grpo.models.media_batches import patches_per_pass, plan_passes
from vlm_grpo.models.runner import ModelRunner


class FeatureStore:
    """Keeps the current batch's features on the device, and up to `cache_bytes` of earlier ones on the host."""

    def __init__(self, runner: ModelRunner, cache_bytes: int) -> None:
        self.runner = runner
        self.cache_bytes = cache_bytes
        self.max_patches = patches_per_pass(runner.model.device)
        self._current: dict[str, Features] = {}
        self._earlier: OrderedDict[str, Features] = OrderedDict()
        self.cached_bytes = 0

    def get(self, media: EncodedMedia) -> Features:
        if media.key in self._earlier:
            features = self._earlier.pop(media.key)
            self.cached_bytes -= _size(features)
            self._current[media.key] = tuple(tensor.to(self.runner.model.device) for tensor in features)
        if media.key not in self._current:
            with torch.no_grad():
                self._current[media.key] = self.encode(media)
        return self._current[media.key]

    def has(self, media: EncodedMedia) -> bool:
        return media.key in self._current or media.key in self._earlier

    def missing(self, media: Sequence[EncodedMedia]) -> list[list[EncodedMedia]]:
        """Those that are not stored yet, by the pass that would encode them."""
        return self.plan(list({one.key: one for one in media if not self.has(one)}.values()), self.max_patches)

    def prefetch(self, media: Sequence[EncodedMedia], check_stop: Callable[[], None]) -> None:
        """Encodes those that are not stored yet. `check_stop` is called before each pass."""
        for together in self.missing(media):
            check_stop()
            self.store(together)

    @torch.no_grad()
    def store(self, together: Sequence[EncodedMedia]) -> None:
        for one, features in zip(together, self.encode_together(together), strict=True):
            # A view would keep the features of the entire pass in memory.
            self.put(one, tuple(map(torch.clone, features)) if len(together) > 1 else features)

    def put(self, media: EncodedMedia, features: Features) -> None:
        if earlier := self._earlier.pop(media.key, None):
            self.cached_bytes -= _size(earlier)
        self._current[media.key] = features

    def plan(self, media: Sequence[EncodedMedia], max_patches: int) -> list[list[EncodedMedia]]:
        return plan_passes(self.runner.family, media, max_patches)

    def encode(self, media: EncodedMedia) -> Features:
        return self.runner.encode_media(media.kind, self._inputs_on_device(media))

    def encode_together(self, media: Sequence[EncodedMedia]) -> list[Features]:
        """Runs one of the passes that `plan` returns."""
        if len(media) == 1:
            return [self.encode(media[0])]
        family, kind = self.runner.family, media[0].kind
        lengths = [cast(MediaSize, family.media_size(kind, one.inputs)).tokens for one in media]
        joined = self.runner.encode_media(kind, self._joined_inputs(media))
        return list(zip(*(tensor.split(lengths) for tensor in joined), strict=True))

    def end_batch(self) -> None:
        for key, features in self._current.items() if self.cache_bytes else ():
            self._earlier[key] = tuple(tensor.cpu() for tensor in features)
            self.cached_bytes += _size(features)
        self._current.clear()
        while self.cached_bytes > self.cache_bytes:
            self.cached_bytes -= _size(self._earlier.popitem(last=False)[1])

    def weights_changed(self) -> None:
        self._current.clear()
        self._earlier.clear()
        self.cached_bytes = 0

    def _inputs_on_device(self, media: EncodedMedia) -> dict[str, Tensor]:
        return {name: tensor.to(self.runner.model.device) for name, tensor in media.inputs.items()}

    def _joined_inputs(self, media: Sequence[EncodedMedia]) -> dict[str, Tensor]:
        each = [self._inputs_on_device(one) for one in media]
        return {name: torch.cat([one[name] for one in each], self.runner.family.media_axis) for name in each[0]}


def _size(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features)
