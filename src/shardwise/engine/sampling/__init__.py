"""Sampling from logits that are sharded by vocabulary."""
