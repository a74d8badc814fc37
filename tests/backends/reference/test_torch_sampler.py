"""The sampler on PyTorch's operations against the host's, on the same logits."""

import math
import random

import numpy as np
import pytest
import torch

from shardwise.backends.reference.sampler import TorchSampler
from shardwise.distributed.collectives.subgroups import Single
from shardwise.engine.sampling.device_inputs import Picker
from shardwise.engine.sampling.sampler import Row, Sampler
from shardwise.engine.sampling.state import SamplingState
from shardwise.protocol.logit_bias import LogitBias
from shardwise.protocol.messages import Request, SamplingMetadata
from support.cuda import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
HOT = [{}, {"top_k": 1}, {"top_k": 5}, {"top_p": 0.05}, {"top_p": 0.7}, {"top_p": 1e-300}, {"min_p": 0.9}]
SETTINGS = [
    {},
    *({"temperature": 3.0} | each for each in HOT),
    {"temperature": 1.0, "top_k": 6, "top_p": 0.5, "min_p": 0.01},
    {"temperature": 1.0, "top_k": 5000, "top_p": 0.9},
    {"repetition_penalty": 3.0},
    {"presence_penalty": 1.0, "temperature": 0.3},
    {"frequency_penalty": 0.37, "logit_bias": LogitBias.of({3: 2.0, 4: -math.inf})},
    {"min_tokens": 4, "stop_ids": frozenset({5})},
]


class Both:
    def __init__(self, rows, vocabulary, settings):
        self.ours = TorchSampler(rows, vocabulary, torch.device(DEVICE))
        self.theirs, self.picker = Sampler(Single(), range(vocabulary)), Picker(self.ours)
        self.states = [
            SamplingState(Request(seed, [5, 0], SamplingMetadata(seed=seed, **each)), range(vocabulary))
            for seed, each in enumerate(settings)
        ]

    @torch.inference_mode()
    def step(self, states, logits):
        self.ours(logits.to(DEVICE), self.picker.picks([(state, state.position) for state in states]))
        rows = [Row(row, state, None, None) for row, state in zip(logits.float().numpy(), states, strict=True)]
        expected = [-1 if choice.token is None else choice.token for choice in self.theirs.choose(rows)]
        assert self.ours.sampled.tolist() == expected
        for state, token in zip(states, expected, strict=True):
            state.accept(token)
        return expected


@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 9), (3, 9), (70, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_settings_together_while_the_slots_change_hands(dtype, rows, vocabulary):
    both, generator = Both(rows, vocabulary, SETTINGS * -(-rows // len(SETTINGS))), random.Random(0)
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0)).to(dtype).expand(rows, -1)
    for each in (both.ours, both.theirs):
        each.rule_out(np.array([7]))
    steps = [both.step(generator.sample(both.states, rows), logits) for _ in range(4 + 150 // rows)]
    assert len(tokens := set(np.ravel(steps))) > 5 and 7 not in tokens


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "min_p": 0.1}, {"temperature": 1.0, "top_p": 0.5}])
def test_logits_that_are_not_finite(settings):
    both, logits = Both(4, 2100, [settings] * 4), torch.zeros(4, 2100)
    logits[0, 2099], logits[1, 0], logits[2], logits[3, :2099] = math.nan, math.inf, -math.inf, -math.inf
    assert both.step(both.states, logits) == [-1, -1, -1, 2099]


def test_the_lowest_id_wins_a_tie():
    both, logits = Both(1, 70_000, [{}]), torch.zeros(1, 70_000, dtype=torch.bfloat16)
    logits[0, [7, 9, 69_000]] = 1
    assert both.step(both.states, logits) == [7]
