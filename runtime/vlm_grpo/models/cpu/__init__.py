"""Optimizations for the CPU only. None of them changes the results."""
