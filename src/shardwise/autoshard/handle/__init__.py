"""Calling a module that the ranks hold."""
