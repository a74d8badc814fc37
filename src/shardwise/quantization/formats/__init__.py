"""A module for each format that ranks hold weights in."""
