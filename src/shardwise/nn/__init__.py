"""Parallel layers, for people who write their own model. They run under `shardwise.launch` or torchrun."""

from shardwise.nn.layers import ColumnParallelLinear, ParallelEmbedding, RowParallelLinear

__all__ = ["ColumnParallelLinear", "ParallelEmbedding", "RowParallelLinear"]
