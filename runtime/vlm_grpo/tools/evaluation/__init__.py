"""`vlm-grpo eval`: scores a model or saved replies on held-out rows. The entry point is `run.evaluate`."""
