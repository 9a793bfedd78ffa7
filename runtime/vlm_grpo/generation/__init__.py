"""Samplers: they take `Request`s and return sampled tokens."""
