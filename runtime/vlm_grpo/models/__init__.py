"""One adapter a model family, and the loaded policy."""
