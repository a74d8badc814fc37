"""Modules made of torch's attention and convolutions."""

import torch
from torch import nn
from torch.nn import functional

from support.zoo import rerandomised


class Residual(nn.Module):
    """As in a diffusion UNet."""

    def __init__(self, groups, scales):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(6, 20, 3, padding=1), nn.Conv2d(20, 6, 3, padding=1, padding_mode="reflect")
        self.time, self.norm, self.scales = nn.Linear(8, 40 if scales else 20), nn.GroupNorm(groups, 20), scales

    def forward(self, x, time):
        inner, time = self.conv1(x), self.time(time)[:, :, None, None]
        if self.scales:
            scale, shift = time.chunk(2, 1)
            return x + self.conv2(functional.silu(self.norm(inner) * (1 + scale) + shift))
        return x + self.conv2(functional.silu(self.norm(inner + time)))


class Denoiser(nn.Module):
    def __init__(self, groups=5):
        super().__init__()
        self.blocks = nn.ModuleList([Residual(groups, scales=False), Residual(groups, scales=True)])

    def forward(self, x, time):
        for block in self.blocks:
            x = block(x, time)
        return x


class Attending(nn.Module):
    """Returns the attention's weights too."""

    def __init__(self, heads=4, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(24, heads, batch_first=True, **options)

    def forward(self, x):
        mixed, weights = self.attention(x, x, x)
        return torch.cat([mixed, weights], -1)


class Mixed(nn.Module):
    """Has a region of each kind."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(24, 4, 30, dropout=0, batch_first=True)
        self.convolutions = nn.Sequential(nn.Conv1d(24, 10, 3), nn.BatchNorm1d(10), nn.GELU(), nn.Conv1d(10, 4, 2))

    def forward(self, x):
        return self.convolutions(self.layer(x).transpose(1, 2))


def _pair(*between, width=10):
    return nn.Sequential(nn.Conv2d(6, width, 3), *between, nn.Conv2d(width, 5, 2, stride=2))


def _transformer():
    return nn.Transformer(24, 4, 1, 1, 30, dropout=0, batch_first=True)


IMAGES, TOKENS = (4, 6, 10, 10), (4, 7, 24)  # as many rows and columns as `_pair` has channels
# How to build each, the shapes of its inputs, and how much of it is split.
MODULES = {
    "mixed": (Mixed, [TOKENS], 1),
    "denoiser": (Denoiser, [IMAGES, (4, 8)], 1),
    "transformer": (_transformer, [TOKENS, (4, 5, 24)], 1),
    "attention weights": (Attending, [TOKENS], 1),
    "fewer heads than ranks": (lambda: Attending(2, add_bias_kv=True), [TOKENS], 1),
    "fewer groups than ranks": (lambda: Denoiser(2), [IMAGES, (4, 8)], 1),
    "batch norm": (lambda: _pair(nn.BatchNorm2d(10), nn.ReLU(), nn.MaxPool2d(2)), [IMAGES], 1),
    "batch norm without weights": (lambda: _pair(nn.BatchNorm2d(10, affine=False), nn.Tanh()), [IMAGES], 1),
    "batch norm between linears": (
        lambda: nn.Sequential(nn.Linear(8, 10), nn.BatchNorm1d(10), nn.Tanh(), nn.Linear(10, 3)),
        [(4, 8)],
        1,
    ),
    "instance norm": (lambda: _pair(nn.InstanceNorm2d(10, affine=True), nn.PReLU(10)), [IMAGES], 1),
    "depthwise": (lambda: _pair(nn.Conv2d(10, 10, 3, groups=10), nn.ReLU()), [IMAGES], 1),
    "transposed": (
        lambda: nn.Sequential(nn.ConvTranspose2d(6, 10, 3, 2), nn.ReLU(), nn.ConvTranspose2d(10, 5, 2)),
        [IMAGES],
        1,
    ),
    "volumes": (lambda: nn.Sequential(nn.Conv3d(2, 7, 2), nn.ELU(), nn.Conv3d(7, 3, 2)), [(4, 2, 4, 4, 4)], 1),
    "flattened": (lambda: nn.Sequential(nn.Conv2d(6, 5, 9), nn.ReLU(), nn.Flatten(), nn.Linear(20, 3)), [IMAGES], 1),
    "one group": (lambda: _pair(nn.GroupNorm(1, 10)), [IMAGES], 0),
    "softmax across channels": (lambda: _pair(nn.Softmax(1)), [IMAGES], 0),
    "neighbouring channels": (lambda: _pair(nn.LocalResponseNorm(3, alpha=5)), [IMAGES], 0),
    "shuffled channels": (lambda: _pair(nn.ChannelShuffle(2)), [IMAGES], None),
}


def build(name):
    make, shapes, _ = MODULES[name]
    model, generator = rerandomised(make()), torch.Generator().manual_seed(1)
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.uniform_(0.5, 1.5, generator=generator)
    return model, tuple(torch.randn(shape, generator=generator) for shape in shapes)
