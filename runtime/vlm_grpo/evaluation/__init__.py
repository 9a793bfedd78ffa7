"""Scores on held-out rows: during training (`held_out`), and for `vlm-grpo eval` (`run`)."""
