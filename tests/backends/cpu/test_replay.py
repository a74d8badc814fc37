"""Recording a step of torch operations, and replaying it."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from shardwise.backends.cpu.module_runner import CpuModuleRunner
from shardwise.backends.interface import Chunk
from shardwise.distributed.collectives.subgroups import Single
from support.backends import CAPACITY, cpu_backend

WIDTH = 48
# Each takes two [tokens, WIDTH], and gives another.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: torch.add(a, b, alpha=0.5),
    lambda a, b: (a - b) / 3,
    lambda a, b: 1 - a * b[:, :1].sigmoid(),
    lambda a, b: a / (b.pow(2) + 1),
    lambda a, b: a * torch.rsqrt(b.pow(2).mean(-1, keepdim=True) + 1),
    lambda a, b: a - b.mean(0, keepdim=True) + b.mT.mean(-1),
    lambda a, b: torch.cat([-a[:, 20:], b[:, :20]], -1),
    lambda a, b: torch.stack([a[:, 1::2], -b[:, ::2]], -1).flatten(1),
    lambda a, b: a.view(-1, 3, 16).transpose(1, 2).reshape(-1, WIDTH),
    lambda a, b: functional.silu(a) + functional.gelu(b),
    lambda a, b: functional.gelu(a, approximate="tanh") - b.mT.relu().mT,
    lambda a, b: functional.pad(functional.silu(a[:, 3:]), (3, 0)),
    lambda a, b: functional.layer_norm(a, (WIDTH,)) + b.softmax(-1),
    lambda a, b: a.clone().mul_(0.5).add_(b).clamp_(-2, 2),
    lambda a, b: functional.silu(a + b, inplace=True),
    lambda a, b: torch.empty_like(a).copy_(b[:1]) + a.double().tanh().float(),
    lambda a, b: (a + 0).unsqueeze_(0).squeeze_(0) + b.new_tensor(2.0),
    lambda a, b: a + b.sort(-1).values,
    lambda a, b: (a + 0).index_fill_(1, torch.arange(3), 0.5),
]


def runners(body, threads=1):
    """One that may replay and one that may not, and a list that gets an item at each call of the first's code."""
    kernels, calls = cpu_backend("float32", threads, CAPACITY, None).for_tensors(), []
    values = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)
    matrix = kernels.backend.matrix(values.shape, [values / 4], None)

    def forward(ops):
        calls.append(None)
        x = kernels.look_up(ops.token_ids(), matrix) + ops.positions()[:, None].float().cos()
        return ops.keep_outputs(body(x, lambda rows: kernels.multiply(rows, matrix)))

    return *(CpuModuleRunner(kernels, forward, Single(), may_replay) for may_replay in (True, False)), calls


def decoding(generator, count):
    return [Chunk([generator.randrange(WIDTH)], generator.randrange(16), [[0]], 1) for _ in range(count)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep("-0$|^avx2-1$")
def test_random_programs_give_torch_s_results_without_running_again(seed):
    generator = random.Random(seed)
    program = [(step, generator.random(), generator.random()) for step in generator.sample(STEPS, len(STEPS))]

    def body(x, multiply):
        values = [x, multiply(x)]
        for step, *picks in program:
            values.append(multiply(step(*(values[int(each * len(values))] for each in picks))).tanh())
        return torch.cat(values, -1) * 2

    replaying, eager, calls = runners(body, threads=1 + seed % 2)
    for count in (1, 32, 3, 1, 32, 3):
        chunks = decoding(generator, count)
        np.testing.assert_allclose(replaying.run(chunks).values, eager.run(chunks).values, atol=2e-4)
    assert len(calls) == 6 + 3


STATE = torch.zeros(1)
READS = {
    "item": lambda x: x * float(x[0, 0]),
    "branch": lambda x: x if x[0, 0] > 0 else -x,
    "tolist": lambda x: x * x.tolist()[0][0],
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "mask": lambda x: x + x[x > 0].sum(),
    "nonzero": lambda x: x * len((x > 0).nonzero()),
    "conjugate": lambda x: torch.view_as_real(torch.complex(x, x).conj() * 2).flatten(1),
    "state": lambda x: x + STATE.copy_(x[0, :1]),
}


@pytest.mark.parametrize("name", READS)
def test_code_that_reads_values_or_keeps_state_always_runs(name):
    replaying, eager, calls = runners(lambda x, _: READS[name](x))
    for chunks in (decoding(random.Random(seed), 2) for seed in range(4)):
        np.testing.assert_array_equal(replaying.run(chunks).values, eager.run(chunks).values)
    assert len(calls) == 8
