"""`vlm-grpo demo`: the complete workflow, on generated data."""
