"""Allocating the KV cache's blocks, and reusing them for shared prefixes."""
