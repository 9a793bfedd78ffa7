"""Sampling on vLLM, in the training processes or on servers."""
