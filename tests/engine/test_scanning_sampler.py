"""Sampling on the CPU backend's threads gives the tokens of the NumPy sampler."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from shardwise import native
from shardwise.backends.sampling import Penalties
from shardwise.distributed.collectives.subgroups import Single
from shardwise.engine.sampling.sampler import Row, Sampler
from shardwise.engine.sampling.scanning_sampler import ScanningSampler
from shardwise.engine.sampling.state import SamplingState
from shardwise.protocol.logit_bias import LogitBias
from shardwise.protocol.messages import Request, SamplingMetadata

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WIDTH = 5003
RULED_OUT = np.array([0, 1023, 1024, *range(4900, WIDTH)])
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 20},
    {"top_k": 900},
    {"top_k": 10**12},
    {"top_p": 1e-300},
    {"top_p": 0.05},
    {"top_p": 0.6},
    {"top_p": 0.95},
    {"min_p": 0.3},
    {"top_p": 0.3, "min_p": 0.01},
    {"top_k": 300, "top_p": 0.6, "min_p": 0.1},
    {"repetition_penalty": 3.0, "logit_bias": LogitBias.of({3: 4.0, 4: -math.inf}), "top_p": 0.8},
    {"repetition_penalty": 3.0, "top_k": 20},
    {"presence_penalty": 2.0},
    {"repetition_penalty": 0.8, "presence_penalty": -1.0, "frequency_penalty": 1.5, "top_p": 0.8},
    {"min_tokens": 20, "stop_ids": frozenset(range(0, WIDTH, 2))},
]
SETTINGS = [each | {"temperature": temperature} for each in FILTERS for temperature in (0.0, 1e-6, 0.7, 5.0)]


def choose(kind, group, vocab_range, logits, settings, known):
    sampler = kind(group, vocab_range)
    sampler.rule_out(np.intersect1d(RULED_OUT, vocab_range) - vocab_range.start)
    rows = []
    for seed, (row, setting, token) in enumerate(zip(logits, settings, known, strict=True)):
        request = Request(seed, [5, 2000], SamplingMetadata(seed=seed, **setting))
        own = row[vocab_range.start : vocab_range.stop].copy()
        state, likeliest = SamplingState(request, vocab_range), np.argsort(-row)
        for each in likeliest[~np.isin(likeliest, RULED_OUT)][[0, 0, 0, 1, 2, 2, 4, -1]].tolist():
            state.accept(each)  # so that penalties change the winner
        rows.append(Row(own, state, token, setting.get("logprobs")))
    sampler.choose(rows[::-2])  # an earlier step must leave nothing behind
    return sampler.choose(rows)


def on_both(logits, settings, threads, edges, known=None, sizes=None):
    """The scanning sampler runs on a rank for each range between the edges. A rank is a Python thread here.

    `sizes` gets those of the messages between the ranks.
    """
    module, ranks = native.module(), len(edges) - 1
    memory = np.zeros(module.SharedGroup.bytes_needed(ranks) + 128, np.uint8)
    style, step = module.WaitStyle(spin=False, futex=True), (logits, settings, known or [None] * len(settings))

    def scanning(group, vocab_range):
        team = module.Team(threads, style)
        scanner = module.LogitScanner(native.instruction_set(), team, vocab_range.start, len(vocab_range))
        return ScanningSampler(scanner, group, vocab_range)

    def run_rank(rank, edge):
        shared = memory[-memory.ctypes.data % 128 :]
        group = module.SharedGroup(shared, rank, ranks, np.zeros(1, np.uint64), style, "portable")

        def all_gather(message):
            sizes.append(len(message))
            return group.all_gather(message)

        watched = group if sizes is None else SimpleNamespace(all_gather=all_gather)
        return choose(scanning, watched, range(*edge), *step)

    with ThreadPoolExecutor(ranks) as pool:
        ours, *others = pool.map(run_rank, range(ranks), pairwise(edges))
    assert all(each == ours for each in others)
    return ours, choose(Sampler, Single(), range(WIDTH), *step)


@pytest.mark.parametrize(
    ("threads", "edges"), [(1, (0, WIDTH)), (16, (0, WIDTH)), (3, (0, 2500, WIDTH)), (7, (0, 9, 9, 3100, WIDTH))]
)
@pytest.mark.parametrize("has_ties", [False, True])
def test_every_setting_gives_the_twins_token(threads, edges, has_ties):
    logits = np.random.default_rng(threads).normal(0, 2, (2 * len(SETTINGS), WIDTH)).astype(np.float32)
    logits[:, RULED_OUT] += 5
    if has_ties:
        logits = logits.round()
    ours, theirs = on_both(logits, SETTINGS * 2, threads, edges)
    assert ours == theirs
    assert len({choice.token for choice in ours}) > 50


@pytest.mark.parametrize("setting", [*(each for each in FILTERS if each.get("top_k", 0) < WIDTH), {"logprobs": 20}])
def test_ranks_exchange_candidates_and_not_logits(setting):
    logits = np.random.default_rng(0).normal(0, 2, (1, WIDTH)).astype(np.float32)  # so flat that top_p keeps thousands
    on_both(logits, [setting | {"temperature": 5.0}], 1, (0, 2500, WIDTH), sizes=(sizes := []))
    asked = setting.get("top_k", 0) + setting.get("logprobs", 0)
    assert max(sizes) < 100 + 13 * asked  # an id and a score for each


@pytest.mark.parametrize("instruction_set", native.module().instruction_sets())
def test_log_probabilities_of_sampled_and_known_tokens(instruction_set, monkeypatch):
    monkeypatch.setenv("SHARDWISE_ISA", instruction_set)
    settings = [{"temperature": 1.3, "logprobs": count, "repetition_penalty": 2.0} for count in (0, 5, 100, WIDTH)] * 2
    logits = np.random.default_rng(0).normal(0, 4, (8, WIDTH)).astype(np.float32)
    known = [None] * 4 + [0, 7, 3000, WIDTH - 1]
    ours, theirs = on_both(logits, settings, 3, (0, 2500, WIDTH), known)
    for own, expected in zip(ours, theirs, strict=True):
        assert (own.token, list(own.logprobs)) == (expected.token, list(expected.logprobs))
        np.testing.assert_allclose(list(own.logprobs.values()), list(expected.logprobs.values()), atol=1e-6)
    assert on_both(logits, settings, 16, (0, 2500, WIDTH), known)[0] == ours


def test_penalties_stay_inside_the_row():
    module, row = native.module(), np.zeros(10, np.float32)
    scanner = module.LogitScanner("portable", module.Team(1, module.WaitStyle(spin=False, futex=True)), 0, 10)
    good = Penalties(row, row.copy(), [9], 2.0, [0], [1], 1.0, 1.0)
    for wrong in ({"seen": [10]}, {"generated": [-1]}, {"counts": [1, 1]}, {"scores": row[:9]}):
        with pytest.raises(ValueError, match=r"outside the logits|needs a count|wrong width"):
            scanner.penalize([good._replace(**wrong)])


@pytest.mark.parametrize(("place", "value"), [(77, math.nan), (4000, math.inf), (1024, math.nan), (..., -math.inf)])
def test_broken_logits_fail_their_own_row(place, value):
    settings = [each | {"logprobs": 2} for each in SETTINGS]
    logits = np.random.default_rng(0).normal(0, 2, (len(settings), WIDTH)).astype(np.float32)
    broken = np.arange(len(settings)) % 3 > 0
    for row in np.flatnonzero(broken):
        logits[row, place] = value
    ours, theirs = on_both(logits, settings, 3, (0, 2500, WIDTH))
    assert [choice.token is None for choice in ours] == broken.tolist()
    assert [choice.token for choice in ours] == [choice.token for choice in theirs]
