"""Everything that can be known before the weights load."""
