"""The model families, and the loaded policy."""
