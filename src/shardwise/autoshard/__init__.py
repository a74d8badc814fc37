"""Sharding any torch module, which keeps its own forward: `load`, `parallelize` and `plan`."""
