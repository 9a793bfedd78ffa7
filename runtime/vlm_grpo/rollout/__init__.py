"""From examples to groups of sampled completions."""
