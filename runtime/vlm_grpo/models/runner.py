"""Every pass through a model, and every access to its weights, goes through its `ModelRunner`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from vlm_grpo.models.families.base import Features, ModelFamily


class ModelRunner:
    """Runs a model that is complete in this process. `distributed.sharded.ShardedRunner` runs a sharded one."""

    def __init__(self, model: Any, family: ModelFamily) -> None:
        self.model, self.family = model, family

    def encode_media(self, kind: str, inputs: Mapping[str, Tensor]) -> Features:
        return self.family.encode_media(self.model, kind, inputs)

    def head_inputs(self, last: int, **inputs: Any) -> Tensor:
        """The hidden states that `head` turns into logits, at the last `last` positions of each row."""
        return self.family.head_inputs(self.model, last, **inputs)

    @property
    def head(self) -> Callable[[Tensor], Tensor]:
        return self.family.head(self.model)

    def weight(self, name: str) -> Tensor:
        """One complete weight. If the model is sharded, all ranks must call this together."""
        return self.model.get_parameter(name).detach()

    def set_weight(self, name: str, value: Tensor) -> None:
        self.weight(name).copy_(value)
