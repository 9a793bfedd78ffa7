"""The stable import path of `ModelFamily`, for users' files. `Adapter` is its released name."""

from vlm_grpo.models.families.base import ModelFamily

Adapter = ModelFamily

__all__ = ["Adapter", "ModelFamily"]
