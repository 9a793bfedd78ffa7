"""Utilities for every layer: findings, the console, files, signals and worker processes. Imports no torch."""
