"""Functions from a transformers config to a decoder spec."""
