"""Sharding an operation's operands alike."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise.nn.sharded.placements import Shard, Shards, keeping
from shardwise.nn.sharded.tensor import ShardedTensor, local_shard, shape_of, shards_of


def aligned(
    operands: Sequence[Any], is_kept: Callable[[Shard], bool] = lambda shard: True
) -> tuple[list[Any], Shards] | None:
    """Each operand's local values, and the shards of their broadcast: those of the activation that has the most."""
    tensors = [each for each in operands if isinstance(each, Tensor) and each.ndim]
    activations = [each for each in tensors if isinstance(each, ShardedTensor) and not each.is_weight]
    if not activations:
        return None
    lead, ndim = max(activations, key=lambda each: len(each.shards)), max(each.ndim for each in tensors)
    heads = lead.mesh.head_group
    # Between a column and its row, a tensor that is not sharded by heads still differs between those ranks. The
    # residual stream can meet one only by broadcasting, over channels or over an axis of heads, wherever they lie.
    may_meet_heads = ndim > min(3, lead.ndim) or 1 in shape_of(lead)[1:]
    all_agree = all(any(shard.group is heads and not shard.is_stored for shard in shards_of(each)) for each in tensors)
    shards = tuple(shard.on(shard.axis + ndim - lead.ndim) for shard in lead.shards)
    keeps_heads = all_agree or not may_meet_heads
    shards = keeping(shards, lambda shard: is_kept(shard) and (shard.group is not heads or keeps_heads))

    def part(each: Any) -> Any:
        if not isinstance(each, Tensor):
            return each
        sizes = [1] * (ndim - each.ndim) + shape_of(each)
        own = tuple(shard.on(shard.axis + each.ndim - ndim) for shard in shards if sizes[shard.axis] > 1)
        return local_shard(each, own)

    for shard in shards:  # torch must see any mismatch, which sharding could hide
        sizes = {shape_of(each)[shard.axis - ndim] for each in tensors if each.ndim >= ndim - shard.axis}
        if len(sizes - {1}) > 1:
            return None
    return list(map(part, operands)), shards


def argument(args: Sequence[Any], kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def shard_number(shards: Shards) -> int:
    """The same on the ranks that hold the same shard."""
    return sum(shard.group.index * shard.group.stride for shard in shards)
