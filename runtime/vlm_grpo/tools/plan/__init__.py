"""`vlm-grpo plan`: the fastest settings that fit the given GPUs."""
