"""Collectives on torch tensors."""

import torch
from torch import Tensor

from shardwise.distributed.collectives.process_group import ProcessGroup, gather

_WIDER_THAN_FLOAT32 = (torch.float64, torch.complex64, torch.complex128, torch.int32, torch.int64)


def all_reduce(group: ProcessGroup, partial: Tensor) -> Tensor:
    """It may consume `partial`. Sums are at least float32, and pass through host memory."""
    if partial.dtype in _WIDER_THAN_FLOAT32:
        return torch.as_tensor(sum(gather(group, partial.numpy(force=True))), device=partial.device)
    values = partial.detach().to("cpu", torch.float32).contiguous()
    group.all_reduce(values.view(-1).numpy())
    return values.to(partial.device, partial.dtype)
