"""Translates the settings of other trainers into ours."""
