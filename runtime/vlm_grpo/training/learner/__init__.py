"""From scored groups to an update of the weights."""
