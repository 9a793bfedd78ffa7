"""`vlm-grpo serve` and `vlm-grpo ask`: serve a model, and send a question to a model."""
