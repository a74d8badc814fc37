"""Whole torch modules without their weights: building, copying and sending them, and filling in a rank's slices."""
