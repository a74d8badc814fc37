"""The fast decoder: its spec, which the caller builds, and the shard of it that a rank loads."""
