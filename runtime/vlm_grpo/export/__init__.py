"""From any checkpoint to a Hugging Face folder."""
