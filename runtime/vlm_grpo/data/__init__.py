"""Readers that turn users' files into examples. Imports no torch."""
