"""Collectives on torch tensors."""

import torch
from torch import Tensor

from shardwise.collectives.group import Group, gather


def all_reduce(group: Group, partial: Tensor) -> Tensor:
    """It may consume `partial`. Sums are float32, or float64 for such tensors, and pass through host memory."""
    if partial.dtype == torch.float64:
        return torch.as_tensor(sum(gather(group, partial.detach().cpu().numpy())), device=partial.device)
    values = partial.detach().to("cpu", torch.float32).contiguous()
    group.all_reduce(values.view(-1).numpy())
    return values.to(partial.device, partial.dtype)
