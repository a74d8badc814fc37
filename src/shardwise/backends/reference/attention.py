"""Attention over one context. Queries are [chunks, queries, KV heads, group, dim], and so are the results.

Keys and values are [chunks, KV heads, keys, dim].
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shardwise.backends.reference.activations import FUNCTIONS
from shardwise.backends.reference.context import Context
from shardwise.backends.reference.workspace import joined


def attend_fused(context: Context, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """`enable_gqa` works with only one of torch's fused kernels, so these layouts do without it."""
    _, count, _, group, dim = queries.shape
    if count == 1:  # the heads of a group stand in for its queries
        mask = None if context.is_causal else context.bias(queries.dtype)
        return scaled_dot_product_attention(queries[:, 0], keys, values, mask, scale=scale)[:, None]
    is_square = count == keys.shape[2]
    if context.is_causal and (is_square or (queries.is_cuda and dim % 8 == 0 and not context.is_one_run)):
        # The KV heads stand in for a batch.
        keys, values = (each.transpose(0, 1).expand(-1, group, -1, -1) for each in (keys, values))
        mask = None if is_square else _causal_mask(count, keys.shape[2])
        own = queries[0].permute(1, 2, 0, 3)
        mixed = scaled_dot_product_attention(own, keys, values, mask, is_causal=is_square, scale=scale)
        return mixed.permute(2, 0, 1, 3)[None]
    parts = []
    for rows, is_seen in context.runs():
        own, mask = queries[:, rows].transpose(1, 2).flatten(2, 3), is_seen.repeat_interleave(group, 1)[:, None]
        mixed = scaled_dot_product_attention(own, keys, values, mask, scale=scale)
        parts.append(mixed.unflatten(2, (-1, group)).transpose(1, 2))
    return joined(parts, 1)


def _causal_mask(queries: int, keys: int) -> Tensor:
    """One that CUDA's kernels need not read."""
    from torch.nn.attention.bias import causal_lower_right  # late, since it takes seconds

    return causal_lower_right(queries, keys)


def attend_by_scores(
    context: Context,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    soft_cap: float | None = None,
    slopes: Tensor | None = None,
    selection: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """In float32, and with the log of each head's sum of exp(score). Where it sees nothing: 0 and minus infinity.

    `selection` is [chunks, queries, chosen], with the only slots that each query may see, in ascending order.
    """
    keys, values, (kv_heads, group) = keys.float(), values.float(), queries.shape[2:4]
    mixed, log_masses = [], []
    for rows, is_seen in context.runs():
        if selection is not None:
            chosen, slots = selection[:, rows].contiguous(), context.slots[:, None].expand_as(is_seen).contiguous()
            places = torch.searchsorted(chosen, slots).clamp(max=chosen.shape[2] - 1)
            is_seen = is_seen & (chosen.gather(2, places) == slots)
        own, is_hidden = (queries[:, rows].float() * scale).transpose(1, 2).flatten(2, 3), ~is_seen[:, None, :, None]
        scores = (own @ keys.mT).unflatten(2, (-1, group))  # [chunks, KV heads, queries, group, keys]
        if soft_cap:
            scores = FUNCTIONS["soft_cap"](scores, soft_cap)
        if slopes is not None:
            scores -= slopes.view(kv_heads, 1, group, 1) * context.distances(rows)[:, None, :, None]
        weights = scores.masked_fill_(is_hidden, -torch.inf).softmax(-1)
        own = (weights.flatten(2, 3) @ values).unflatten(2, (-1, group))
        mixed.append(own.masked_fill_(is_hidden.all(-1, keepdim=True), 0))
        log_masses.append(scores.logsumexp(-1))
    return joined(mixed, 2).transpose(1, 2), joined(log_masses, 2).transpose(1, 2)
