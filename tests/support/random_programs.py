"""What the random programs that test both kinds of sharded tensor have in common."""

import torch


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def at(axis, index):
    return (slice(None),) * axis + (index,)


def changed_through_a_view(x, a, _b):
    x = x * 1
    x[at(a, slice(1))].mul_(3)
    return x
