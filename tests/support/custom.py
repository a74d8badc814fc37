"""Modules as people write them, with no transformers in them."""

import dataclasses
import enum

import torch
from torch import nn
from torch.nn import functional

from support.zoo import rerandomised


class Attention(nn.Module):
    def __init__(self, width=48, heads=6):
        super().__init__()
        self.width, self.heads = width, heads
        self.fused, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))

    def forward(self, x):
        batch, length, _ = x.shape
        v, q, k = self.fused(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q * self.temperature, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, self.width))


class Mlp(nn.Module):
    def __init__(self, between=functional.relu):
        super().__init__()
        self.up, self.between, self.down = nn.Linear(48, 100), between, nn.Linear(100, 48)

    def forward(self, x):
        return self.down(self.between(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.mlp = nn.LayerNorm(48), Attention(), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(101, 48), nn.Sequential(Block(), Block())
        self.head = nn.Linear(48, 101, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.blocks(self.table(ids)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(48, 30), nn.ModuleList(Mlp() for _ in range(30))

    def forward(self, x):
        rows = x.flatten(0, 1)
        chosen, result = self.router(rows).argmax(-1), torch.zeros_like(rows)
        for index in chosen.unique().tolist():
            result[chosen == index] = self.experts[index](rows[chosen == index])
        return result.view(x.shape)


class Leaky(Mlp):
    """Returns its inner activations too, or their mean if asked."""

    def forward(self, x, mean=False):
        inner = self.up(x).relu()
        return self.down(inner), inner.mean(-1) if mean else None


class UsesWeights(Mlp):
    def forward(self, x):
        return super().forward(x) / self.up.weight.norm()


class Unused(Mlp):
    def __init__(self):
        super().__init__()
        self.other = Mlp()

    def forward(self, x):
        return super().forward(x) if x.shape[1] < 10 else self.other(x)


class LocalHeads(Attention):
    """Half the heads see only their neighbours, which a short input hides."""

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.fused(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        is_far = (torch.arange(length)[:, None] - torch.arange(length)).abs() > 9
        mask = ~(is_far & (torch.arange(self.heads) < self.heads // 2)[:, None, None])
        return self.out(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


@dataclasses.dataclass
class Settings:
    divisor: float = 1.0


class Stateful(Mlp):
    def __init__(self):
        super().__init__(nn.GELU())
        self.config, self.calls = Settings(), 0
        self.register_buffer("memory", torch.zeros(48))

    def forward(self, x):
        self.calls += 1
        self.memory.lerp_(x.mean((0, 1)), 0.5)
        return super().forward(x + self.memory) / self.config.divisor

    def encode(self, x):
        return x + self.down(self.up(x).tanh())

    def soften(self, x):
        return self.down(self.up(x).softmax(-1))


class Sign(enum.StrEnum):
    PLUS = "plus"


class Switched(Mlp):
    def forward(self, x, sign="plus"):
        return super().forward(x if sign == Sign.PLUS else -x)


class Reader(nn.Module):
    """Uses its weights in the ways that go past a linear layer's forward."""

    def __init__(self):
        super().__init__()
        self.decoder, self.attention = Decoder(), nn.MultiheadAttention(48, 6, batch_first=True)
        self.direct = nn.Linear(48, 48)

    def forward(self, ids):
        weight = self.direct.weight
        x = self.decoder.blocks(self.decoder.table(ids).to(weight.dtype))
        x = self.attention(x, x, x)[0] @ weight.T / weight.data.norm() + weight[3].to(weight.device)
        return self.decoder.head(x)

    def in_inference_mode(self, ids):
        with torch.inference_mode():
            return self(ids)

    def rows(self, count):
        return self.direct.weight[:count]

    def change(self, way):
        if way == "whole":
            self.direct.weight.data.mul_(2)
        elif way == "row":
            self.direct.weight[0].zero_()
        else:
            self.direct.weight.data = torch.zeros(48, 48)


class Remembering(nn.Module):
    """Has buffers that its calls change, and a save of its own."""

    def __init__(self):
        super().__init__()
        self.decoder, self.stateful = Decoder(), Stateful()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("scratch", torch.ones(1), persistent=False)

    def forward(self, ids):
        self.steps = self.steps + 1
        return self.decoder.head(self.stateful(self.decoder.blocks(self.decoder.table(ids))))

    def save(self, folder):
        raise AssertionError


def _clip(x):
    return x * (1000 / x.detach().norm(dim=-1, keepdim=True)).clamp(max=1)


def _roll(x):
    return x.roll(1, -1)


def _keep_largest(x):
    return x * (x >= x.topk(10).values[..., -1:])


# How to build each, and the least and the most of it that should be split.
MODULES = {
    "decoder": (Decoder, 0.99, 1),
    "experts": (Experts, 0.99, 1),
    "stack": (lambda: nn.Sequential(nn.Linear(48, 70), nn.Tanh(), nn.Linear(70, 9)), 1, 1),
    "norm inside": (lambda: Mlp(nn.LayerNorm(100)), 1, 1),
    "rolled channels": (lambda: Mlp(_roll), 0, 1),
    "softmax across channels": (lambda: Mlp(nn.Softmax(-1)), 0, 0),
    "top k across channels": (lambda: Mlp(_keep_largest), 0, 0),
    "detached norm across channels": (lambda: Mlp(_clip), 0, 0),
    "local and global heads": (lambda: nn.Sequential(nn.LayerNorm(48), LocalHeads()), 0, 1),
    "weights used directly": (UsesWeights, 0, 0),
    "branch that the probe never ran": (Unused, 0.5, 0.5),
    "torch's encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(48, 6, 100, batch_first=True), 2),
        1,
        1,
    ),
}


def build(name):
    model = rerandomised(MODULES[name][0]())
    generator = torch.Generator().manual_seed(1)
    if name == "decoder":
        return model, torch.randint(101, (3, 20), generator=generator)
    return model, torch.randn(3, 20, 48, generator=generator)


def split_all():
    """On a rank: for each module, its plan, its output and its gradients."""
    import shardwise as sw

    results = {}
    for name in MODULES:
        whole, x = build(name)
        model = sw.parallelize(whole, mesh=sw.Mesh())
        results[name] = model.plan, *output_and_gradients(model, x)
    return results


def output_and_gradients(model, x):
    output = model(x.requires_grad_(x.is_floating_point()))
    output.sin().sum().backward()
    gradients = {name: each.grad for name, each in [*model.named_parameters(), ("input", x)] if each.grad is not None}
    return output.detach(), gradients
