"""`vlm-grpo check` and `vlm-grpo contract`."""
