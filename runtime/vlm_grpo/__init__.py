"""GRPO for vision-language models. Importing this package needs only the standard library."""

__version__ = "0.1.0"
