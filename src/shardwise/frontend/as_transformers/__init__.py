"""The fast decoder behind the interface of a transformers model."""
