"""Gated delta net and Mamba-2 in the chunked form: within a run of tokens, as attention with a decaying mask."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardwise.backends.interface import UNIT_EPSILON, Recurrence
from shardwise.backends.reference.recurrent import Segments
from shardwise.backends.reference.workspace import Workspace, joined, upload

_RUN_TOKENS, _RUN_TOKENS_ON_CPU = 256, 64


def recur(segments: Segments, qkv: Tensor, steps: Tensor, recurrence: Recurrence, workspace: Workspace) -> Tensor:
    heads, groups, key_dim, floats = recurrence.heads, recurrence.groups, recurrence.key_dim, workspace.floats
    if not heads:
        return qkv
    vectors = qkv[:, : 2 * groups * key_dim].unflatten(1, (2, groups, key_dim))
    values = qkv[:, 2 * groups * key_dim :].unflatten(1, (heads, -1))
    step = functional.softplus(steps[:, -heads:] + floats(recurrence.step_biases))
    gains = step = step.clamp(*recurrence.step_limits)
    log_decays = -floats(recurrence.rates) * step
    if recurrence.delta_rule:
        gains = steps[:, -2 * heads : -heads].sigmoid()
        vectors = vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + UNIT_EPSILON)
        vectors[:, 0].mul_(key_dim**-0.5)
    group_of = workspace.once(
        lambda r: upload(np.arange(groups).repeat(np.diff(r.group_starts)), qkv.device), recurrence
    )
    out, most = torch.empty_like(values), _RUN_TOKENS_ON_CPU if qkv.is_cpu else _RUN_TOKENS

    def advance(state: Tensor, *by_token: Tensor) -> tuple[Tensor, Tensor]:
        parts = []
        for start in range(0, by_token[0].shape[1], most):
            vectors, values, gates = (each[:, start : start + most].movedim(1, -2) for each in by_token)
            queries, keys = vectors.index_select(2, group_of).unbind(1)
            run = _run if keys.shape[2] > 1 else _one_token
            part, state = run(state, queries, keys, values, gates[..., :1], gates[..., 1:], recurrence.delta_rule)
            parts.append(part)
        return joined(parts, 2).transpose(1, 2), state

    segments.run(recurrence.state, advance, out, vectors, values, torch.stack([log_decays, gains], -1))
    if recurrence.skips is not None:
        out.addcmul_(floats(recurrence.skips)[:, None], values)
    return out.flatten(1)


def _one_token(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, gain: Tensor, delta_rule: bool
) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp()
    state.addcmul_(key.mT, gain * (value - key @ state if delta_rule else value))
    return query @ state, state


def _run(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, gains: Tensor, delta_rule: bool
) -> tuple[Tensor, Tensor]:
    """The results, and the state after them. All but the state are [segments, heads, tokens, ...]."""
    # What is left at token i of token j's update. A difference of two running sums would lose the small decays.
    between = log_decays.expand(-1, -1, -1, keys.shape[2]).tril(-1).cumsum(2).exp().tril()
    from_start = log_decays.cumsum(2).exp()
    if delta_rule:  # an update corrects what its key recalls, also from the run's earlier updates
        overlaps, errors = gains * (keys @ keys.mT) * between, gains * (values - from_start * (keys @ state))
        updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    else:
        updates = gains * values
    out = from_start * (queries @ state) + (queries @ keys.mT * between) @ updates
    return out, from_start[:, :, -1:] * state + keys.mT @ (between[:, :, -1, :, None] * updates)
