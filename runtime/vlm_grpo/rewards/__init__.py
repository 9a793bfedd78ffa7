"""Scores replies with built-in rewards and plug-ins, under time limits. This package does not import torch.

The names exported here are public, for reward files and environments.
"""

from vlm_grpo.data.boxes import boxes_in
from vlm_grpo.data.points import points_in
from vlm_grpo.rewards.image_view import label_to_pixels, reply_to_pixels

__all__ = ["boxes_in", "label_to_pixels", "points_in", "reply_to_pixels"]
