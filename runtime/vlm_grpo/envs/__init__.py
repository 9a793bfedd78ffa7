"""Environments for episodes of several turns. No torch."""

from vlm_grpo.envs.base import Chat, Environment, Step, user_message

__all__ = ["Chat", "Environment", "Step", "user_message"]
