"""What a graph needs of a step, checked with no GPU, and the graphs that are captured at start-up."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.batch import Shape
from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.interface import Activation, AdaptedMatrix, Capacity, LowRank, MatrixChange, Projection
from shardwise.backends.reference.activations import activated
from shardwise.backends.sampling import Pick
from shardwise.distributed.collectives.communicator import Alone
from support.cuda import gpu_of
from support.meta_gpu import NotReplayable, chunk_for, kernels_replaced, runner_on_meta, strict_capture
from support.models import SIZES, tiny_config

pytestmark = pytest.mark.slow
CAPACITY = Capacity(2100, 32, 200, context=2100)
FILTERS = Pick(slot=0, temperature=1, top_k=5, top_p=0.9, reach=1)


def faults():
    x, kept, scale = torch.empty(4, device="meta"), {}, iter([1, 2])
    moving = [x, torch.empty_like(x)]
    return {
        "a value": (lambda: x.sum().item(), "waits"),
        "a size": (lambda: x[x > 0], "waits"),
        "an upload": (lambda: x + torch.ones(4).to(x.device), "copies"),
        "an allocation": (lambda: kept.setdefault("counters", x.new_zeros(4)) + 1, "keeps"),
        "a pointer": (lambda: moving.pop() + 1, "moved"),
        "a number": (lambda: x * next(scale), "moved"),
    }


@pytest.mark.parametrize("fault", faults())
def test_the_stand_in_for_capture_notices(fault):
    work, words = faults()[fault]
    with pytest.raises(NotReplayable, match=words):
        strict_capture(work)()


def run_every_kind_of_step(config, **options):
    runner, capacity = runner_on_meta(config, CAPACITY, **options)
    chunk = partial(chunk_for, capacity)
    steps = [
        ([chunk(1, 9)], Pick()),
        ([chunk(1, 40), chunk(20), chunk(3, 7, 3)], FILTERS),
        ([chunk(5, 9, 5, parents=(-1, -1, 0, 1), copies=((3, 0),))], Pick()),
        ([chunk(30, outputs=0)], Pick()),
        ([chunk(2070), chunk(1, 5)], Pick()),
    ]
    with kernels_replaced():
        for chunks, pick in steps:
            for _ in range(2):
                logits, _ = runner.queue(chunks, False, [pick] * sum(each.outputs for each in chunks))
            assert len(logits) == sum(each.outputs for each in chunks)
        assert runner.queue([chunk(4, outputs=4)], True, [Pick()] * 4)[1]
    return [key.tokens for key in runner.graphs.replays if isinstance(key, Shape)]


@pytest.mark.parametrize("family", SIZES)
@pytest.mark.sweep("^(llama|qwen3_5_moe_text|glm_moe_dsa)$")
def test_no_step_waits_for_the_device_and_the_small_ones_can_be_replayed(family):
    has_indexer = hasattr(config := tiny_config(family), "index_topk")
    assert run_every_kind_of_step(config) == ([1, 8] if has_indexer else [1, 32, 8, 32])


@pytest.mark.parametrize(
    "options",
    [{"quantize": "int4", "kv_dtype": "int8"}, {"tp": 2, "cache_split": "positions"}, {"tp": 2, "dtype": "float32"}],
    ids=["quantized", "split-cache", "shard"],
)
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
@pytest.mark.sweep("mixtral-quantized")
def test_nor_with_other_formats_and_layouts(family, options):
    assert run_every_kind_of_step(tiny_config(family), **options) == [1, 32, 8, 32]


def adapted_runner(capacity):
    """Its logits are `table[token] @ weight.T`, where the adapters' ranks are 3, none and 70."""
    backend, generator = CudaBackend(gpu_of(), Alone(), "float32", capacity), np.random.default_rng(0)

    def made(*shape):
        values = generator.normal(size=shape).astype(np.float32)
        return values, backend.matrix(shape, [values], None)

    (table, on_device), (weight, base) = made(9, 70), made(150, 70)
    weights, changes = [weight], [MatrixChange()]
    for ranks in ([3, 3], [], [70]):
        factors, terms = generator.random(150, np.float32), []
        weights.append(weight * factors[:, None])
        for rank, (first, stop) in zip(ranks, [(10, 135), (140, 150)], strict=False):
            (a, ours), (b, theirs) = made(rank, 70), made(stop - first, rank)
            weights[-1][first:stop] += b @ a
            terms.append(LowRank(ours, theirs, first))
        changes.append(MatrixChange(tuple(terms), factors))
    projection = Projection(AdaptedMatrix(base, tuple(changes), 150))
    runner = backend.prepare(
        lambda ops: ops.linear(ops.keep_outputs(ops.embed(on_device, 0)), projection), [range(150)]
    )

    def check(chunks):
        wanted = [table[c.tokens[len(c.tokens) - c.outputs :]] @ weights[c.adapter].T for c in chunks]
        before, ours = len(runner.graphs.replays), runner.run(chunks, picks=[Pick()] * sum(map(len, wanted)))
        np.testing.assert_allclose(ours.logits.cpu(), np.vstack(wanted), atol=2e-3)
        assert ours.tokens() == np.vstack(wanted).argmax(1).tolist()
        return len(runner.graphs.replays) - before

    return runner, check


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activation", "is_gated"),
    [(Activation("silu"), True), (Activation("clamped_swiglu", (1.7, 2.0)), True), (Activation("gelu"), False)],
)
def test_a_product_is_activated_after_its_adapter(activation, is_gated):
    backend, generator = CudaBackend(gpu_of(), Alone(), "float32", CAPACITY), np.random.default_rng(0)
    table, up, gate = generator.normal(size=(3, 40, 40)).astype(np.float32)
    factors = generator.random(40, np.float32)
    on_device, ours, our_gate = (backend.matrix(each.shape, [each], None) for each in (table, up, gate))
    adapted = AdaptedMatrix(ours, (MatrixChange(), MatrixChange((), factors)), 40)
    projection = Projection(adapted, our_gate if is_gated else None, activation)
    runner = backend.prepare(lambda ops: ops.linear(ops.embed(on_device, 0), projection), [range(40)])
    chunk = chunk_for(CAPACITY, 3, outputs=3, adapter=1)
    products = [torch.from_numpy(table[chunk.tokens] @ each.T) for each in (up * factors[:, None], gate)]
    wanted = activated(products[0], products[1] if is_gated else None, activation)
    np.testing.assert_allclose(runner.run([chunk], picks=[Pick()] * 3).logits.cpu(), wanted, rtol=1e-3, atol=2e-3)


@pytest.mark.gpu
def test_one_graph_serves_any_mix_of_adapters():
    (_, check), generator = adapted_runner(CAPACITY), random.Random(0)

    def step(*adapters):
        chunks = (chunk_for(CAPACITY, 1, 5, adapter=adapter) for adapter in adapters)
        return [each._replace(tokens=[generator.randrange(9)]) for each in chunks]

    steps = [step(*[1] * 17, 2, 0, 3), step(*generator.choices(range(4), k=30)), step(3, *[0] * 20)]
    assert list(map(check, steps)) == [0, 2, 0]  # the forward, and sampling
    check([chunk_for(CAPACITY, 14, adapter=3), chunk_for(CAPACITY, 2, outputs=2, adapter=1)])


@pytest.mark.gpu
def test_usual_steps_find_their_graphs_after_warming_up(monkeypatch):
    monkeypatch.setattr("shardwise.backends.cuda.runner._CAPTURING_SECONDS", 600)
    runner, check = adapted_runner(capacity := replace(CAPACITY, step_tokens=8, step_outputs=3))
    runner.warm_up()
    chunk, graphs = partial(chunk_for, capacity), runner.graphs.replays
    before = {key for key in graphs if isinstance(key, Shape)}
    for chunks in [[chunk(1, 3)], [chunk(1, 3)] * 3, [chunk(2)], [chunk(1, 3), chunk(6)]] * 2:
        check(chunks)
    assert {key for key in graphs if isinstance(key, Shape)} == before


@pytest.mark.gpu
def test_a_slow_device_captures_only_the_largest_graph_at_start_up(monkeypatch):
    monkeypatch.setattr("shardwise.backends.cuda.runner._CAPTURING_SECONDS", 0)
    runner, _ = adapted_runner(replace(CAPACITY, step_tokens=8, step_outputs=1))
    runner.warm_up()
    assert [key.tokens for key in runner.graphs.replays if isinstance(key, Shape) and key.tiles] == [8]


@pytest.mark.gpu
def test_a_nearly_full_device_keeps_no_graphs_of_prompts(monkeypatch):
    monkeypatch.setattr(CudaDevice, "is_nearly_full", lambda _: True)
    runner, check = adapted_runner(capacity := replace(CAPACITY, step_tokens=8, step_outputs=1))
    runner.warm_up()
    assert [check([chunk_for(capacity, 3)]) for _ in range(2)] == [0, 0]
    assert Shape.of([chunk_for(capacity, 1)]) in runner.graphs.replays
