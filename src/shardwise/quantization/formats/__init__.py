"""A module for each format that ranks hold weights in, which `quantize=` also rounds to."""
