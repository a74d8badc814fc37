"""Rank processes, their placement and their collectives."""
