"""Caches vision features, so that each distinct image is encoded once per version of the weights."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch

from vlm_grpo.models.encoding import EncodedMedia
from vlm_grpo.models.families.base import Features
from vlm_grpo.models.runner import ModelRunner


class FeatureStore:
    """Keeps the current batch's features on the device, and up to `cache_bytes` of earlier ones on the host."""

    def __init__(self, runner: ModelRunner, cache_bytes: int) -> None:
        self._runner = runner
        self.cache_bytes = cache_bytes
        self._current: dict[str, Features] = {}
        self._earlier: OrderedDict[str, Features] = OrderedDict()
        self.cached_bytes = 0

    def get(self, media: EncodedMedia) -> Features:
        if media.key in self._earlier:
            features = self._earlier.pop(media.key)
            self.cached_bytes -= _size(features)
            self._current[media.key] = tuple(tensor.to(self._runner.model.device) for tensor in features)
        if media.key not in self._current:
            with torch.no_grad():
                self._current[media.key] = self.encode(media)
        return self._current[media.key]

    def prefetch(self, media: Sequence[EncodedMedia], check_stop: Callable[[], None]) -> None:
        """Encodes those that are not stored yet. `check_stop` is called before each pass."""
        for one in media:
            check_stop()
            self.get(one)

    def encode(self, media: EncodedMedia) -> Features:
        inputs = {name: tensor.to(self._runner.model.device) for name, tensor in media.inputs.items()}
        return self._runner.encode_media(media.kind, inputs)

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


def _size(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features)
