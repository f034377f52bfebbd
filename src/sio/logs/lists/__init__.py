"""Finds the lists in a chat completion body, and reorders them without touching anything else."""
