"""The memory estimate of `plan`, `check` and the start of `train`. No weights are loaded."""
