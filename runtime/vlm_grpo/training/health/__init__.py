"""Signs of trouble in the metrics of a run. The trainer and `vlm-grpo diagnose` both use them. No torch."""
