"""What the random programs that test both kinds of sharded tensor have in common."""

import random

import torch


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def at(axis, index):
    return (slice(None),) * axis + (index,)


def changed_through_a_view(x, a, _b):
    x = x * 1
    x[at(a, slice(1))].mul_(3)
    return x


# They decide how a tensor lies in memory. Each takes a tensor and two of its axes.
_LAYOUT_STEPS = [
    lambda x, a, b: x.transpose(a, b),
    lambda x, a, b: x.transpose(0, a) * 2,
    lambda x, a, b: x.transpose(a, b).clone(),
    lambda x, a, b: x.contiguous(),
    lambda x, a, b: x[at(a, slice(1, None))] if x.shape[a] > 1 else x,
    lambda x, a, b: x[at(a, -1)] if x.ndim > 2 else x,
    lambda x, a, b: x.unsqueeze(a),
    lambda x, a, b: x.flatten(a, a + 1) if a + 1 < x.ndim > 2 else x,
    lambda x, a, b: x.unflatten(a, (2, -1)) if x.shape[a] % 2 == 0 else x,
    lambda x, a, b: noise(*x.transpose(a, b).shape).transpose(a, b) + x,
    lambda x, a, b: x.cumsum(a).tanh(),
    lambda x, a, b: x.flip(a),
    lambda x, a, b: torch.nn.functional.layer_norm(x, x.shape[-1:]),
]
_VIEWS_OR_COPIES = [
    lambda x, a, b: x.contiguous(),
    lambda x, a, b: x.transpose(a, b).contiguous(),
    lambda x, a, b: x.flatten(min(a, b), max(a, b)),
    lambda x, a, b: x.reshape(-1, x.shape[b]),
    lambda x, a, b: x.transpose(a, b).reshape(x.shape),
    lambda x, a, b: x.to(memory_format=torch.contiguous_format),
]


def view_or_copy(seed, x):
    """Two tensors after a change to each, which reaches the other only if it is a view, and their contiguity."""
    generator, x = random.Random(seed), x * 1
    for steps in [_LAYOUT_STEPS] * generator.randrange(4) + [_VIEWS_OR_COPIES]:
        source = x
        x = generator.choice(steps)(x, generator.randrange(x.ndim), generator.randrange(x.ndim))
    contiguity = source.is_contiguous(), x.is_contiguous()
    for index, each in enumerate(generator.sample([source, x], 2)):
        each.add_(1 + index)
    return source, x, contiguity
