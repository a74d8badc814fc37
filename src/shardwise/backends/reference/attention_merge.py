"""The sums over the ranks before and after attention, when the cache is split by position."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.backends.head_shares import contributed, wanted, whole_width
from shardwise.backends.interface import Attention, HeadShare

AllReduce = Callable[[Tensor], Tensor]


def all_heads(qkv: Tensor, attention: Attention, share: HeadShare, all_reduce: AllReduce) -> Tensor:
    """Exact in any dtype, since each column is zero on all the ranks but one."""
    whole = qkv.new_zeros(len(qkv), whole_width(attention))
    for source, target, width in contributed(attention, share):
        whole[:, target : target + width] = qkv[:, source : source + width]
    return all_reduce(whole)


def merged(
    mixed: Tensor,
    log_masses: Tensor,
    sinks: Tensor | None,
    attention: Attention,
    share: HeadShare,
    all_reduce: AllReduce,
) -> Tensor:
    """This rank's heads over all the positions, from all the heads over its own. Consumes both tensors.

    `mixed` is float32 [tokens, heads * head_dim]. `log_masses` is [ranks, tokens, heads], with the log of the sum of
    exp(score) in this rank's part and zeros in the others. Where a token sees nothing, they are 0 and minus infinity.
    """
    log_masses = all_reduce(log_masses)
    if sinks is not None:  # as if on one more rank, whose values are zeros
        log_masses = torch.cat([log_masses, sinks.expand_as(log_masses[:1])])
    weights = log_masses.softmax(0)[share.rank]
    mixed.unflatten(1, (-1, attention.head_dim)).mul_(weights[..., None])
    source, _, width = wanted(attention, share)
    return all_reduce(mixed)[:, source : source + width]
