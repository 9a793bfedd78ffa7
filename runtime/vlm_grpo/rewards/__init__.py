"""Scores replies with built-in rewards and plug-ins, under time limits. This package does not import torch."""
