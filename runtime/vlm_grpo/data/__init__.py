"""Readers that turn users' files into examples. No torch."""
