"""Placing and starting ranks: torchrun, Slurm and Ray."""
