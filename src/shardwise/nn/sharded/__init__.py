"""`ShardedTensor`, which looks whole to a module's own forward while the ranks of a replica each hold a shard.

It serves sequence parallelism, the loss over a sharded vocabulary, and the 2D, 2.5D and 3D modes. GlobalTensor does the
same for code outside the model and between replicas, and goes first where a tensor is both.

The operations that work on a shard have rules. Any other gathers the tensor first, so a forward that does something
unforeseen loses only the saving. A rule decides by whole shapes alone, so all ranks enter the same collectives.
"""

from shardwise.nn.sharded import pointwise, products, shapes
from shardwise.nn.sharded.tensor import (
    ShardedTensor,
    full_tensors,
    local_shard,
    map_nested,
    shape_of,
    shards_of,
    up_to_date,
)

ShardedTensor.rules = pointwise.RULES | products.RULES | shapes.RULES

__all__ = ["ShardedTensor", "full_tensors", "local_shard", "map_nested", "shape_of", "shards_of", "up_to_date"]
