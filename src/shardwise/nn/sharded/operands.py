"""Cutting an operation's operands alike."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise.nn.cuts import Cut, Cuts, keeping
from shardwise.nn.sharded.tensor import Sharded, cuts_of, part_for, shape_of


def aligned(
    operands: Sequence[Any], is_kept: Callable[[Cut], bool] = lambda cut: True
) -> tuple[list[Any], Cuts] | None:
    """Each operand's part, and the cuts of their broadcast: those of the activation that has the most."""
    tensors = [each for each in operands if isinstance(each, Tensor) and each.ndim]
    activations = [each for each in tensors if isinstance(each, Sharded) and not each.is_weight]
    if not activations:
        return None
    lead, ndim = max(activations, key=lambda each: len(each.cuts)), max(each.ndim for each in tensors)
    heads = lead.mesh.head_group
    # Between a column and its row, a tensor that is not cut by heads still differs between those ranks. The residual
    # stream can meet one only by broadcasting, over channels or over an axis of heads, wherever those lie.
    may_meet_heads = ndim > min(3, lead.ndim) or 1 in shape_of(lead)[1:]
    all_agree = all(any(cut.line is heads and not cut.is_stored for cut in cuts_of(each)) for each in tensors)
    cuts = tuple(cut.on(cut.axis + ndim - lead.ndim) for cut in lead.cuts)
    cuts = keeping(cuts, lambda cut: is_kept(cut) and (cut.line is not heads or all_agree or not may_meet_heads))

    def part(each: Any) -> Any:
        if not isinstance(each, Tensor):
            return each
        sizes = [1] * (ndim - each.ndim) + shape_of(each)
        return part_for(each, tuple(cut.on(cut.axis + each.ndim - ndim) for cut in cuts if sizes[cut.axis] > 1))

    for cut in cuts:  # torch must see any mismatch, which cutting could hide
        sizes = {shape_of(each)[cut.axis - ndim] for each in tensors if each.ndim >= ndim - cut.axis}
        if len(sizes - {1}) > 1:
            return None
    return list(map(part, operands)), cuts


def argument(args: Sequence[Any], kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def part_number(cuts: Cuts) -> int:
    """The same on the ranks that hold the same part."""
    return sum(cut.line.index * cut.line.stride for cut in cuts)
