"""The whole journey on generated data."""
