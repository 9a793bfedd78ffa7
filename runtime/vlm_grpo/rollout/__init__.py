"""Turns rows into groups of sampled and scored replies."""
