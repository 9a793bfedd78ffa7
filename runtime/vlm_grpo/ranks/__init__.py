"""What ranks tell each other, and how they notice that one is gone."""
