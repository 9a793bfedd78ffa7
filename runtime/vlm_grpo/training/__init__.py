"""The training loop, with its learner, checkpoints, validation and logs."""
