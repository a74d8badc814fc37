"""A layer's stacked experts on a backend's kernels, through transformers' `ExpertsInterface`."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.held_weight import HeldWeight, can_multiply
from shardwise.autoshard.modules.matrices import has_experts_interface
from shardwise.nn.watch import as_part_of
from shardwise.nn.wiring import ConfigView

_NAME = "shardwise"


def plug_in_experts(model: nn.Module) -> None:
    """In each module's own view of its config, since the shared one is the user's to read and to save."""
    experts: Any
    for experts in filter(has_experts_interface, model.modules()):
        if isinstance(experts.down_proj, HeldWeight):
            sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS.register(_NAME, _run_experts)
            experts.config = experts.config if isinstance(experts.config, ConfigView) else ConfigView(experts.config)
            vars(experts.config)["_experts_implementation"] = _NAME


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    if not all(can_multiply(hidden_states, getattr(experts, name)) for name in (up, "down_proj")):
        return type(experts).forward.__wrapped__(experts, hidden_states, top_k_index, top_k_weights)
    chosen, width = top_k_index.shape[-1], hidden_states.shape[-1]
    choices, weights = top_k_index.reshape(-1), top_k_weights.reshape(-1, chosen, 1)
    rows = hidden_states.reshape(-1, 1, width).expand(-1, chosen, -1).reshape(-1, width)  # one for each choice
    inner = _project(experts, up, rows, choices)
    outer = _project(
        experts, "down_proj", experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner), choices
    )
    if getattr(experts, "has_post_expert_norm", False):
        outer = experts._apply_post_expert_norm(outer, choices)
    mixed = (outer.view(len(weights), chosen, outer.shape[-1]) * weights).sum(1)
    return mixed.to(hidden_states.dtype).view(*hidden_states.shape[:-1], outer.shape[-1])


def _project(experts: Any, name: str, rows: Tensor, choices: Tensor) -> Tensor:
    held = getattr(experts, name).held
    with torch._C.DisableTorchFunction():  # or the guard would take a kernel's launch for the model's code
        product: Tensor = held.kernels.multiply_chosen(rows, held.matrices, choices)
    product = as_part_of(product, rows)
    return product + getattr(experts, f"{name}_bias").index_select(0, choices) if experts.has_bias else product
