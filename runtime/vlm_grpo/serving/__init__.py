"""Serving a model, and asking one."""
