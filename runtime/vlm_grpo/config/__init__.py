"""The typed schema of all settings, and the config of each component. This package does not import torch."""
