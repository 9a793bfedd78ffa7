"""Scores for replies: built-in rewards, plug-ins and time limits. No torch."""
