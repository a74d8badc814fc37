"""Shards a custom module, which has five heads and a fused QKV projection, over two ranks."""

import torch
from torch import nn
from torch.nn import functional

import shardwise as sw


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


whole = nn.Sequential(*(Block(width=80, heads=5) for _ in range(4)))
x = torch.randn(2, 10, 80)
with sw.parallelize(whole, tp=2, example_inputs=x) as split:
    print(split.plan)
    print(f"\nLargest difference from one process: {(split(x) - whole(x)).abs().max():.1e}")
