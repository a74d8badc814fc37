"""A module and some functions to trace for XLA devices. The rank imports them from here."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from support import custom


class Trier(nn.Module):
    """Three kinds of region, none of which three devices divide, and then any function."""

    def __init__(self):
        super().__init__()
        self.fused, self.normed, self.fixed = custom.Attention(heads=4), custom.Mlp(nn.LayerNorm(100)), FourHeads()
        self.calls, self.seen, self.generator = 0, [], np.random.default_rng(0)
        self.plain = torch.zeros(1)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, function=None, *args):
        return function(self, x, *args) if function else self.fixed(self.normed(self.fused(x)))


class FourHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(48, 48), nn.Linear(48, 48)

    def forward(self, x):
        return self.down(self.up(x).unflatten(-1, (4, 12)).softmax(-1).flatten(-2))


def writes_through_views(_, x):
    y = x.clone()
    row = y[0]
    y[:, 1:4:2] += 1
    y.transpose(0, 1)[0].mul_(2)
    y.data[1, ..., -3:] = x[0, :, :3]
    y[y < -1] = 7
    y[torch.tensor([1, 0]), torch.tensor([2, -1])] = x[0, :2]
    x.add_(1)
    return y, row, x, x.type_as(torch.ones(1, dtype=torch.half))


def writes_within_torch(_, x):
    """Each of these changes a tensor of its own in place."""
    x.mul_(2)
    return (
        functional.rms_norm(x, [48], x[0, 0]),
        functional.cosine_similarity(x, x.flip(0)),
        functional.pad(x, (1, 2), "circular"),
        functional.binary_cross_entropy_with_logits(x, x.sigmoid()),
    )


def meets_corner_cases(_, x):
    ids, broken = (x * 2).long(), x.log()
    return (
        ids ** (ids % 3 - 1),
        ids.abs().byte().topk(3, largest=False).values,
        broken.sign(),
        torch.addmm(broken[0, :, :5], x[0], x[1].T, beta=0, alpha=2),
        torch.addmm(x[0, 0, :5], x[0], x[1].T, beta=3),
        x.sub(ids, alpha=2).add(1, alpha=3),
        x.index_select(1, torch.tensor(3)),
    )


def counts_in_integers(_, x):
    ids = (x * 9).long()
    large = ids * (2**40 + 1)
    divided = large.div(7, rounding_mode="trunc"), large // 7, large % 1001, large.fmod(1001)
    return large + 1, [each - each.amax() // 2 for each in divided], ids / 2, ids**2, (ids > 0).cumsum(1), x.argmax(-1)


def pools_and_resizes(_, x):
    image = x.view(2, 4, 6, 10)
    return (
        functional.max_pool2d(image, 3, 2, 1),
        functional.max_pool2d(image.round(), (2, 3), 3, 1, 2, ceil_mode=True, return_indices=True),
        functional.max_pool2d((image * 9).long() * 2**40, 2),
        functional.avg_pool2d(image, 2),
        functional.avg_pool2d(image, 4, 3, 1, ceil_mode=True),
        functional.avg_pool2d(image, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        functional.conv_transpose2d(image, image.transpose(0, 1)[..., :3, :2], x[0, 0, :4], 2, 1, (0, 1), 2, 2),
        functional.adaptive_avg_pool1d(x, 1),
        functional.adaptive_avg_pool1d(x.mT, 1),
        functional.group_norm(image, 2, x[0, 0, :4], x[0, 1, :4]),
        functional.conv2d(image, image[:, :, :3, :3], padding="valid"),
        functional.interpolate(image, (7, 5), mode="bilinear"),
    )


def catches_the_error(_, x):
    try:
        return x * float(x.max())
    except Exception:
        return x


class _Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return 2 * x


def sorts_ties(_, x):
    return *_Doubling.apply(x).round().sort(descending=True, stable=True), *x.topk(3, dim=1, largest=False)
