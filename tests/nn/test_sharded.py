"""Random programs give the same values and gradients on a sharded tensor as on a whole one."""

import random

import pytest
import torch
from torch.nn import functional

import shardwise as sw
from shardwise.distributed.mesh import rank_mesh
from shardwise.nn.randomness import RngTracker
from shardwise.nn.sharded import ShardedTensor, full_tensors
from shardwise.nn.sharded.placements import redistribute, shard_axis
from support.random_programs import at, changed_through_a_view, noise, view_or_copy
from support.scenarios import Scenarios

pytestmark = pytest.mark.slow


def changed_under_a_view(x, a, b):
    view = (x := x * 1).transpose(a, b)
    x += 1
    return view


def copy_changed(x, a, b):
    x = x * 1
    x.transpose(a, b).contiguous().add_(1)
    return x


# Each takes a tensor and two of its axes.
STEPS = [
    lambda x, a, b: x.transpose(a, b),
    lambda x, a, b: x.permute(*reversed(range(x.ndim))).contiguous(),
    lambda x, a, b: x.flatten(min(a, b), max(a, b)),
    lambda x, a, b: x.unflatten(a, (2, -1)) if x.shape[a] % 2 == 0 else x.unsqueeze(a),
    lambda x, a, b: x.reshape(-1, x.size(b)),
    lambda x, a, b: x.squeeze(a).unsqueeze(-1).squeeze(-1),
    lambda x, a, b: x[at(a, None)].expand(*x.shape[:a], 2, *x.shape[a:]),
    lambda x, a, b: x[at(a, -1)],
    lambda x, a, b: x[at(a, slice(x.shape[a] // 2, 99))][..., None],
    lambda x, a, b: x.chunk(2, a)[-1],
    lambda x, a, b: torch.cat([noise(*x.shape), x, x.tanh()], a),
    lambda x, a, b: torch.stack([x, -x], dim=b),
    lambda x, a, b: x.softmax(a) - x.mean(b, keepdim=True),
    lambda x, a, b: x.sum(a) / len(x),
    lambda x, a, b: x * noise(*x.shape[a:]) + x.transpose(a, b).sum(b).mean(),
    lambda x, a, b: noise(2, *x.shape).where(noise(*x.shape[b:]) > 0, x),
    lambda x, a, b: functional.layer_norm(x, x.shape[-1:], noise(x.shape[-1])),
    lambda x, a, b: functional.linear(x, noise(4, x.shape[-1])),
    lambda x, a, b: x[..., None] @ x[..., None, :] if x.numel() < 300 else x,
    lambda x, a, b: functional.cross_entropy(y := x.reshape(-1, x.shape[-1]), torch.arange(len(y)) % y.shape[1]) * x,
    changed_through_a_view,
    changed_under_a_view,
    copy_changed,
]


def run(seed, x):
    generator, divided = random.Random(seed), 0
    for _ in range(5):
        x = x if x.ndim else x[None]
        x = generator.choice(STEPS)(x, generator.randrange(x.ndim), generator.randrange(x.ndim))
        divided += isinstance(x, ShardedTensor)
    return full_tensors(x), divided


def sharded(whole, shards, mesh):
    own = redistribute(whole, (), shards).clone()
    return ShardedTensor.from_local(own, shards, RngTracker(mesh, "cpu"))


def random_start(seed, mesh):
    """A whole tensor, and the same with two axes sharded, or one of them twice."""
    generator = random.Random(seed)
    whole = noise(*generator.choice([(2, 4, 6), (4, 3, 5), (8, 4), (4, 1, 4), (2, 2, 3)])).requires_grad_()
    first, second = (generator.randrange(whole.ndim) for _ in range(2))
    if first == second:
        shards = shard_axis(first, whole.shape[first], [mesh.row_group, mesh.head_group], evenly=True)
    else:
        shards = shard_axis(first, whole.shape[first], [mesh.row_group])
        shards += shard_axis(second, whole.shape[second], [mesh.head_group])
    return whole, sharded(whole, shards, mesh)


scenarios = Scenarios()


@scenarios.on(4)
def any_program(_folder):
    mesh, divided = rank_mesh(sw.Mesh(mode="2d")), 0
    for seed in range(300):
        whole, x = random_start(seed, mesh)
        ours, count = run(seed, x)
        theirs, divided = run(seed, whole)[0], divided + count
        torch.testing.assert_close(ours, theirs, msg=f"Seed {seed} gives other values")
        ours, theirs = (torch.autograd.grad(each.sin().sum(), whole)[0] for each in (ours, theirs))
        torch.testing.assert_close(mesh.tp_group.all_reduce(ours) / 4, theirs, msg=f"Seed {seed}: another gradient")
    assert divided > 500


@scenarios.on(4)
def views_and_copies_are_those_of_one_process(_folder):
    mesh, wrong = rank_mesh(sw.Mesh(mode="2d")), []
    for seed in range(300):
        (*theirs, expected), (*ours, contiguity) = (view_or_copy(seed, x) for x in random_start(seed, mesh))
        if not all(map(torch.allclose, full_tensors(ours), theirs)) or contiguity != expected:
            wrong.append(seed)
    assert not wrong, wrong


@scenarios.on(4)
def values_that_float32_cannot_hold_are_gathered_exactly(_folder):
    mesh = rank_mesh(sw.Mesh(mode="2d"))
    for whole in (noise(4, 3).float() * (1 + 2j), torch.arange(4) + 2**24):
        assert full_tensors(sharded(whole, shard_axis(0, 4, [mesh.head_group]), mesh)).equal(whole)


@scenarios.on(4)
def a_ranks_own_channels_meet_a_gate_from_the_stream(_folder):
    """As in 3D, where the ranks that differ in their heads divide the stream's rows."""
    mesh, gate = rank_mesh(sw.Mesh(mode="2d")), noise(4, 1, 3)
    own = noise(4, 2, 3) + mesh.head_group.index
    divided = sharded(gate, shard_axis(0, 4, [mesh.row_group, mesh.head_group]), mesh)
    torch.testing.assert_close(full_tensors(divided * own), gate * own)


test_on_ranks = scenarios.as_test()
