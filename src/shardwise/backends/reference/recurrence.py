"""Gated delta net and Mamba-2 in the chunked form: within a run of tokens, as attention with a decaying mask."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardwise.backends.interface import UNIT_EPSILON, Chunk, Recurrence
from shardwise.backends.reference.recurrent import run_segments

_RUN_TOKENS = 64


def recur(chunks: Sequence[Chunk], qkv: Tensor, steps: Tensor, recurrence: Recurrence) -> Tensor:
    heads, groups, key_dim = recurrence.heads, recurrence.groups, recurrence.key_dim
    if not heads:
        return qkv
    vectors = qkv[:, : 2 * groups * key_dim].unflatten(1, (2, groups, key_dim)).permute(1, 2, 0, 3)
    values = qkv[:, 2 * groups * key_dim :].unflatten(1, (heads, -1)).transpose(0, 1)  # [heads, tokens, value_dim]
    step = functional.softplus(steps[:, -heads:] + qkv.new_tensor(recurrence.step_biases))
    gains = step = step.clamp(*recurrence.step_limits)
    log_decays = (-qkv.new_tensor(recurrence.rates) * step).T  # [heads, tokens]
    if recurrence.delta_rule:
        gains = steps[:, -2 * heads : -heads].sigmoid()
        vectors = vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + UNIT_EPSILON)
        vectors[0] *= key_dim**-0.5
    group_of = torch.as_tensor(np.arange(groups).repeat(np.diff(recurrence.group_starts)), device=qkv.device)
    out = torch.empty_like(values)

    def advance(rows: slice, state: Tensor) -> Tensor:
        for start in range(rows.start, rows.stop, _RUN_TOKENS):
            run = slice(start, min(start + _RUN_TOKENS, rows.stop))
            (queries, keys), gates = vectors[:, group_of, run], (log_decays[:, run], gains[run].T[..., None])
            out[:, run], state = _run(state, queries, keys, values[:, run], *gates, recurrence.delta_rule)
        return state

    run_segments(chunks, recurrence.state, advance)
    if recurrence.skips is not None:
        out += qkv.new_tensor(recurrence.skips)[:, None, None] * values
    return out.transpose(0, 1).flatten(1)


def _run(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, gains: Tensor, delta_rule: bool
) -> tuple[Tensor, Tensor]:
    """The results, and the state after them. All but the state are [heads, tokens, ...]."""
    # What is left at token i of token j's update. A difference of two running sums would lose the small decays.
    between = log_decays[..., None].expand(-1, -1, keys.shape[1]).tril(-1).cumsum(1).exp().tril()
    from_start = log_decays.cumsum(1).exp()[..., None]
    if delta_rule:  # an update corrects what its key recalls, also from the run's earlier updates
        overlaps, errors = gains * (keys @ keys.mT) * between, gains * (values - from_start * (keys @ state))
        updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    else:
        updates = gains * values
    out = from_start * (queries @ state) + (queries @ keys.mT * between) @ updates
    return out, from_start[:, -1:] * state + keys.mT @ (between[:, -1, :, None] * updates)
