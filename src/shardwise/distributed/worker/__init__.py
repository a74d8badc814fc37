"""Rank: a process's connection to the caller, and its process groups."""
