"""Modules with branches that probing does not run."""

import dataclasses
import os

import torch
from torch import nn
from torch.nn import functional

from support import custom
from support.zoo import rerandomised

SCALE = 1.0
SHIFT = torch.zeros(16)


def _zero_the_first(h):
    h = h.clone()
    h[..., :10] = 0
    return h


def _through_a_view(h):
    copy = torch.zeros(h.shape)
    copy.view(-1).copy_(h.flatten())
    return copy.softmax(-1)


# What a call can ask for between the two matrices.
MIXING = {
    "normalize": lambda h: functional.normalize(h, dim=-1),
    "softmax": lambda h: h.softmax(-1),
    "centre": lambda h: h - h.mean(-1, keepdim=True),
    "by width": lambda h: h * h.shape[-1] ** -0.5,
    "by position": lambda h: h * torch.linspace(0, 1, h.size(-1)),
    "zero the first": _zero_the_first,
    "through a view": _through_a_view,
    "threshold": lambda h: h / 2 if h.max() > 1e6 else h,
    "clipped norm": lambda h: h * (1e6 / h.norm(dim=-1, keepdim=True)).clamp(max=1),
    "where": lambda h: torch.where(h > 1e6, h.softmax(-1), h),
    "numpy": lambda h: torch.from_numpy(h.detach().numpy().cumsum(-1)),
}
APART = {
    "square": lambda h: h * h + 1,
    "clamped": lambda h: torch.where(h > 0, h.clamp(max=0.1), -h),
    "over positions": lambda h: h.softmax(1).cumsum(1),
    "over the batch": lambda h: h - h.mean(0),
}


@dataclasses.dataclass
class Settings:
    normalize: bool = False


class Mlp(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.up, self.down, self.config = nn.Linear(16, 40), nn.Linear(40, 16), Settings()
        self.offsets = [0.0]

    def forward(self, x, between=None, dim=1):
        h = functional.gelu(self.up(x)).softmax(dim)
        if between:
            h = (MIXING | APART)[between](h)
        if self.config.normalize or x.shape[1] > 200 or x.abs().max() > 100:
            h = functional.normalize(h, dim=-1)
        return self.down(h) * SCALE * self.gain + sum(self.offsets)


class Attention(custom.Attention):
    def forward(self, x, averaged=False):
        output = super().forward(x)
        return output / self.heads if averaged else output


class Stack(nn.Module):
    """Only the last layer takes the branch."""

    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(Mlp() for _ in range(3)), nn.LayerNorm(16)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, around=None, **options):
        x = x + self.layers[1](x + self.layers[0](x))
        if around == "weight":
            x = x / self.layers[0].up.weight.norm()
        elif around == "column":
            x = x * self.layers[0].up(x).mean()
        return self.norm(x + self.layers[2](x, **options))

    def count(self):
        self.calls += 1

    def fill(self, x, memory, generator):
        memory["sum"] = memory.get("sum", 0) + self(x.mul_(2)) + torch.rand(1, generator=generator)

    def shifted(self, x):
        x.data.mul_(float(os.environ.get("TEST_GAIN", "1")))
        return self(x) + SHIFT

    def modes(self):
        return torch.is_grad_enabled(), torch.zeros(1).dtype


class Gated(nn.Module):
    """Its weights decide on the branch, so stand-ins for them take the other one."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(16, 40), nn.Linear(40, 16), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        self.hidden = h = functional.gelu(self.up(x))
        return self.down(h / h.shape[-1] if self.gate > 1000 else h)


class Training(nn.Module):
    """`self.training` turns on what `way` names."""

    def __init__(self, way):
        super().__init__()
        self.up, self.down, self.way = nn.Linear(16, 40), nn.Linear(40, 16), way

    def forward(self, x, late=False, inner=False):
        h = functional.gelu(self.up(x))
        if self.training and (self.way == "normalize" or late):
            h = functional.normalize(h, dim=-1)
        if self.training and self.way == "penalty":
            self.penalty = h.square().mean()
        if self.training and self.way == "noise":
            h = functional.dropout(h + torch.randn_like(h), 0.1)
        return (self.down(h), h) if inner else self.down(h)


def build(kind, *args):
    return rerandomised(kind(*args))


def inputs(*shape):
    return torch.randn(*shape or (2, 5), 16, generator=torch.Generator().manual_seed(1))
