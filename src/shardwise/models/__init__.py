"""The decoder of the optimized families: its spec, which the caller builds, and the shard that a rank loads."""
