"""Caller and ranks: building, copying and sending a module without its weights, and filling in a rank's shards."""
