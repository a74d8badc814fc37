"""Implementations of the decoder's few operations."""
