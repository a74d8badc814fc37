"""Tensor-parallel layers in the style of Megatron-LM, for writing a model by hand.

They need a program that runs on every rank, under `shardwise.launch` or torchrun. To shard an existing model, use
`shardwise.load` or `shardwise.parallelize` instead.
"""

from shardwise.nn.layers import ColumnParallelLinear, ParallelEmbedding, RowParallelLinear

__all__ = ["ColumnParallelLinear", "ParallelEmbedding", "RowParallelLinear"]
