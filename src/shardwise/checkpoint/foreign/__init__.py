"""Checkpoints that other tools saved, listed as ordinary ones."""
