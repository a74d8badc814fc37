"""Caller: starting and supervising the rank processes."""
