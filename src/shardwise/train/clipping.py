"""The norm of the whole model's gradient."""

import math

import torch
from torch import Tensor, nn

from shardwise.errors import check_number, check_positive
from shardwise.global_tensor import as_local
from shardwise.nn.mesh_state import mesh_state_of
from shardwise.train.boxes import counted_boxes, local
from shardwise.train.replicas import replicas_of


@as_local()
@torch.no_grad()
def clip_grad_norm(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clips the whole model's gradient, as `torch.nn.utils.clip_grad_norm_` does in one process.

    Args:
        model: A model that `prepare` returned.
        max_norm: The largest norm to allow. With `math.inf`, the norm is only measured.
        norm_type: The order of the norm, which may be `math.inf`.

    Returns:
        The norm before clipping, on every rank.
    """
    if max_norm != math.inf:
        check_number("max_norm", max_norm, 0)
    if norm_type != math.inf:
        check_positive("norm_type", norm_type)
    state = mesh_state_of(model)
    replicas_of(state, to_train=True).settle_gradients()
    gradients = {name: each.grad for name, each in state.model.named_parameters() if each.grad is not None}
    counted = [box.values for name, each in gradients.items() for box in counted_boxes(name, each, state)]
    by_rank = state.mesh.world.gather_objects(norm_of(counted, norm_type))
    norm = torch.linalg.vector_norm(torch.tensor(by_rank, dtype=torch.float64, device="cpu"), norm_type)
    scale = float(max_norm / (norm + 1e-6)) if max_norm != math.inf else 1
    if gradients and not scale >= 1:  # a norm that is NaN spreads, as in torch
        torch._foreach_mul_(list(map(local, gradients.values())), scale)
    result: Tensor = norm.to(state.device, torch.float32)
    return result


def norm_of(tensors: list[Tensor], order: float = 2.0) -> float:
    """By rows, since torch's float32 sum over a whole large matrix is off by as much as 1e-3 on CPUs."""
    if not tensors:
        return 0.0
    rows = [
        torch.linalg.vector_norm(
            torch.atleast_1d(each), order, -1, dtype=torch.promote_types(each.dtype, torch.float32)
        )
        for each in tensors
    ]
    return float(torch.linalg.vector_norm(torch.cat([each.flatten() for each in rows]).cpu().double(), order))
