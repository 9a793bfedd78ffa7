"""Turns flags, YAML files, recipes and EasyR1's keys into checked `Settings`, without importing torch."""
