"""Rank: `GlobalTensor`, which looks like the whole tensor while each rank holds a shard of it, as a DTensor does.

Its placement is a `WeightShard` or a `BatchShard`. Every torch function gives the result that it would on the whole.
Those with a rule in `rules` work on the local shard. Any other gathers the tensor first, or raises if it is too large.
DTensor itself would need equal shards, and raises where it has no rule.
"""

from shardwise.global_tensor.batches import as_local_batch, batch_shard_in, by_rows, checksum, shard_batch
from shardwise.global_tensor.fallback import full_tensor
from shardwise.global_tensor.tensor import GlobalTensor, as_local

__all__ = [
    "GlobalTensor",
    "as_local",
    "as_local_batch",
    "batch_shard_in",
    "by_rows",
    "checksum",
    "full_tensor",
    "shard_batch",
]
