"""Forwards that take turns, and share their products."""

import contextlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from shardwise.autoshard.runner.lockstep import Lockstep, LockstepKernels

MATRICES = [torch.randn(4, 4, generator=torch.Generator().manual_seed(seed)) for seed in range(4)]


@pytest.fixture
def lanes():
    calls = []

    def multiply(x, matrix, bias=None):
        calls.append(len(x))
        return x @ matrix + (0 if bias is None else bias)

    def all_reduce(values):
        calls.append(-values.numel())
        return 2 * values

    with contextlib.closing(Lockstep()) as lockstep:
        yield lockstep, LockstepKernels(SimpleNamespace(multiply=multiply, all_reduce=all_reduce), lockstep), calls


def forward(kernels, rows, path):
    x = torch.full((rows, 4), float(rows))
    for index in path:
        x = kernels.multiply(x, MATRICES[index], torch.ones(4))
    return kernels.all_reduce(x)


def test_forwards_that_part_meet_again(lanes):
    lockstep, kernels, calls = lanes
    tasks = [partial(forward, kernels, *each) for each in [(1, [0, 1, 2, 3]), (2, [0, 2, 3]), (4, [0, 1])]]
    results = lockstep.run(tasks)
    assert calls == [7, 5, 3, 3, -28]
    torch.testing.assert_close(results, [task() for task in tasks])


def test_an_error_reaches_the_caller_and_leaves_the_lanes_usable(lanes):
    lockstep, kernels, _ = lanes
    good, threads = partial(forward, kernels, 1, [0]), torch.get_num_threads()
    with pytest.raises(IndexError):
        lockstep.run([good, partial(forward, kernels, 1, [0, 9])])
    torch.testing.assert_close(lockstep.run([good] * 3), [good()] * 3)
    assert torch.get_num_threads() == threads
