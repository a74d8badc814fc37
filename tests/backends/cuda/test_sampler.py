"""The device's sampler against the host's, on the same logits."""

import math
import random

import pytest
import torch

from shardwise.backends.cuda.sampler import DeviceSampler, picks_of
from shardwise.backends.sampling import Passes, tables_of_picks
from shardwise.distributed.collectives.communicator import Alone
from shardwise.distributed.collectives.subgroups import Single
from shardwise.engine.sampling.device_inputs import Picker
from shardwise.engine.sampling.sampler import Row, Sampler
from shardwise.engine.sampling.state import SamplingState
from shardwise.protocol.logit_bias import LogitBias
from shardwise.protocol.messages import Request, SamplingMetadata
from support.cuda import gpu_of

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class BothSamplers:
    def __init__(self, vocabulary, rows):
        self.gpu, self.vocab_range = gpu_of(), range(vocabulary)
        self.ours, self.theirs = (
            DeviceSampler(self.gpu, Alone(), [self.vocab_range], 0, rows),
            Sampler(Single(), self.vocab_range),
        )
        self.picker = Picker(self.ours)

    def states(self, settings, prompt=(1, 2)):
        return [
            SamplingState(Request(i, list(prompt), SamplingMetadata(seed=i, **each)), self.vocab_range)
            for i, each in enumerate(settings)
        ]

    def step(self, states, logits):
        picks = self.picker.picks([(state, state.position) for state in states])
        tables = picks_of([self.gpu.tensor(each) for each in tables_of_picks(picks)])
        self.ours(logits.to(self.gpu.device), tables, Passes.of(picks))
        rows = [Row(row, state, None, None) for row, state in zip(logits.float().numpy(), states, strict=True)]
        expected = [-1 if choice.token is None else choice.token for choice in self.theirs.choose(rows)]
        assert self.ours.sampled[: len(states)].tolist() == expected
        for state, token in zip(states, expected, strict=True):
            state.accept(token)
        return expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_filters_of_every_kind_in_one_batch(dtype):
    hot = [{}, {"top_k": 1}, {"top_k": 5}, {"top_p": 0.05}, {"top_p": 0.7}, {"top_p": 1e-300}, {"min_p": 0.9}]
    settings = [{}, *({"temperature": 9.0} | each for each in hot), {"temperature": 1e-30, "top_p": 0.5}]
    both, generator = BothSamplers(2100, 10), torch.Generator().manual_seed(0)
    logits = torch.randn(len(settings), 2100, generator=generator) - torch.arange(len(settings))[:, None] % 2 * 4
    assert len(set(both.step(both.states(settings), logits.to(dtype)))) > 5


def test_exactly_the_tokens_that_the_filters_leave_are_drawn():
    both, logits = BothSamplers(12, 8), -torch.arange(12.0).expand(8, 12).contiguous() / 50
    states = both.states([{"temperature": 1.0, "top_k": 6, "top_p": 0.5}] * 4 + [{"temperature": 1.0, "top_k": 2}] * 4)
    tokens = torch.tensor([both.step(states, logits.bfloat16()) for _ in range(4)])
    assert (set(tokens[:, :4].flatten().tolist()), set(tokens[:, 4:].flatten().tolist())) == ({0, 1, 2}, {0, 1})


def test_penalties_follow_each_request_while_the_slots_change_hands():
    settings = [
        {"repetition_penalty": 3.0},
        {"presence_penalty": 1.0, "temperature": 0.3},
        {"frequency_penalty": 0.37, "logit_bias": LogitBias.of({3: 2.0, 4: -math.inf})},
        {"min_tokens": 4, "stop_ids": frozenset({5})},
        {},
    ]
    both, generator = BothSamplers(9, 3), random.Random(0)
    states, logits = both.states(settings, prompt=[5, 0]), torch.tensor([0.5, -1, 0.2, 0, 0.9, 1, -0.3, 0.1, 0.4])
    for _ in range(25):
        both.step(generator.sample(states, 3), logits.expand(3, 9).contiguous())
    assert 5 in states[3].tokens[2:] and len(states[0].generated) > 2


def test_ties_and_logits_that_are_not_finite():
    both, logits = BothSamplers(2100, 5), torch.zeros(5, 2100)
    logits[0, [7, 9, 2090]], logits[1, 2099], logits[2, 0], logits[3] = 1, math.nan, math.inf, -math.inf
    logits[4, :2099] = -math.inf
    assert both.step(both.states([{}] * 5), logits) == [7, -1, -1, -1, 2099]
    assert both.step(both.states([{"temperature": 1.0, "min_p": 0.1}] * 4), logits[1:]) == [-1, -1, -1, 2099]
