"""Choosing each token's experts."""

import math

from torch import Tensor

from shardwise.backends.interface import Routing
from shardwise.backends.reference.workspace import Workspace


def route(router_logits: Tensor, routing: Routing, workspace: Workspace) -> tuple[Tensor, Tensor]:
    """The experts and their weights, each [tokens, chosen]. Equal logits give equal choices on any device."""
    logits = router_logits.float()
    scores = _sigmoid(logits) if routing.scores == "sigmoid" else logits.softmax(-1)
    keys = logits if routing.correction_bias is None else scores + workspace.floats(routing.correction_bias)
    if routing.chosen_groups < routing.groups:
        by_group = keys.unflatten(-1, (routing.groups, -1))
        left_out = _ranked(by_group.topk(2).values.sum(-1))[:, routing.chosen_groups :]
        keys = by_group.scatter(1, left_out[..., None].expand(-1, -1, by_group.shape[-1]), -math.inf).flatten(1)
    choices = _ranked(keys)[:, : routing.chosen]
    weights = scores.gather(-1, choices)
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True) + routing.epsilon
    if routing.scale != 1:
        weights *= routing.scale
    if routing.expert_scales is not None:
        weights *= workspace.floats(routing.expert_scales)[choices]
    return choices, weights


def _sigmoid(logits: Tensor) -> Tensor:
    """Through float64, which hides how devices differ in the last bit. Apple's GPUs lack it."""
    return (logits.cpu() if logits.is_mps else logits).double().sigmoid().float().to(logits.device)


def _ranked(keys: Tensor) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)
