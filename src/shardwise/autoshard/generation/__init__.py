"""Caller: laying out a language model that generates on its own code."""
