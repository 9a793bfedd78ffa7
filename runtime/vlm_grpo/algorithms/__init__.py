"""Pure tensor functions: advantages, losses and KL."""
