"""Rank: the step loop, the scheduler, the KV cache's blocks, sampling and speculative decoding."""
