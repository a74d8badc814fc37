"""Rank: loading a module's shard, and running the caller's calls on it."""
