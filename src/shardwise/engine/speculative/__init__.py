"""Speculative decoding: proposing draft tokens, and choosing how many to verify."""
