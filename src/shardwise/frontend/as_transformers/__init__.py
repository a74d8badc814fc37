"""The decoder behind the interface of a transformers model."""
