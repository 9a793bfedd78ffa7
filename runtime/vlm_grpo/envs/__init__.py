"""Environments for multi-turn episodes. Imports no torch."""

from vlm_grpo.envs.base import Chat, Environment, Step, user_message

__all__ = ["Chat", "Environment", "Step", "user_message"]
