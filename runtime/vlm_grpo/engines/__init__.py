"""How the weights, gradients and optimizer state are spread over the ranks."""
