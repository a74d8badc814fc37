"""Whole steps. A GPU's speed depends on how often they call torch, and on none of them waiting for it."""

import math

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from shardwise.backends.interface import NO_STATE, Attention, Chunk, Rotary, Segment
from shardwise.backends.reference import batching, context
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.distributed.collectives.communicator import Alone
from shardwise.distributed.collectives.subgroups import Single
from shardwise.engine.model_shard import load_shards
from support.backends import built, logits_of, on_cpu
from support.cuda import CAPACITY, DEVICE
from support.draft_heads import layout_of
from support.models import saved, tiny

FAMILIES = ["llama", "qwen3_moe", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_5_text", "nemotron_h"]
SIZES = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}


class Calls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ not in ("__get__", "__len__", "dim", "size", "numel")
        return function(*args, **kwargs or {})


class Ended(Exception):
    pass


def calls_in_a_step(folder, batch):
    """On tensors that have no values, so that reading any is an error."""
    layout = layout_of(folder, None, backend="reference", dtype="bfloat16", kv_cache_tokens=1024)
    job = layout.job(layout.fit_cache({"cpu": (1 << 40, "")}).capacity)
    [shard] = load_shards(job, 0, lambda *given: ReferenceBackend("meta", *given, Single(), 1, Alone()), lambda _: None)

    def forward(ops):
        shard.forward(ops)
        raise Ended

    runner, groups = shard.backend.prepare(forward), len(job.capacity.groups)
    for tokens, source in [(5, NO_STATE), (1, 0)]:
        chunks = [
            Chunk([1] * tokens, 3 + i, [[i, 40]] * groups, 1, segments=(Segment(tokens, source, i),))
            for i in range(batch)
        ]
        with Calls() as counted, pytest.raises(Ended):
            runner.run(chunks)
    return counted.count


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep("llama|qwen3_moe")
def test_decoding_never_waits_and_a_batch_adds_no_calls(family, tmp_path):
    folder = saved(tiny(family, **SIZES), tmp_path)
    assert calls_in_a_step(folder, 8) == calls_in_a_step(folder, 24)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_layer_makes_fewer_calls_than_in_transformers(family, tmp_path):
    def theirs(model, new_tokens):
        with Calls() as counted:
            model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=new_tokens, do_sample=False)
        return counted.count

    counts = []
    for layers in (1, 2):
        model = tiny(family, num_hidden_layers=layers, **SIZES)
        model.set_attn_implementation("sdpa")
        if family == "qwen3_moe":
            model.set_experts_implementation("batched_mm")  # as `generate` does on a GPU
        counts.append([calls_in_a_step(saved(model, tmp_path / str(layers)), 1), theirs(model, 3) - theirs(model, 2)])
    ours, transformers = np.diff(counts, axis=0)[0]
    assert 0 < ours < transformers


def attention_layer(starts, window=None, dim=16):
    def build(backend, matrix):
        heads, kv_heads = starts[-1], len(starts) - 1
        table, cache = matrix(50, (heads + 2 * kv_heads) * dim, scale=1), backend.cache(kv_heads, dim, "float32")
        if isinstance(backend, ReferenceBackend):
            cache.items.fill_(math.nan)  # as unwritten memory may be
        attention = Attention(cache, dim, starts, (0.0,) * heads, Rotary((1.0, 0.1)), 0.25, None, window, None, None)
        return lambda ops: ops.keep_outputs(ops.attend(ops.embed(table, 0), attention))

    return build


def chunk(text, start, count):
    return Chunk([(7 * text + i * i) % 50 for i in range(start, start + count)], start, [[*range(text, 30, 4)]], count)


STEPS = [
    [chunk(0, 0, 40)],
    [chunk(0, 40, 50)],
    [chunk(0, 90, 1)],
    [chunk(1, 0, 3), chunk(0, 91, 1), chunk(2, 0, 19), chunk(3, 0, 1)],
    [chunk(1, 3, 1), chunk(0, 92, 1), chunk(2, 19, 1), chunk(3, 1, 1)],
    [chunk(3, 2, 2), chunk(2, 20, 2)],
]


@pytest.mark.gpu
@pytest.mark.parametrize("most_items", [500, 1 << 20])
@pytest.mark.parametrize(("starts", "window"), [((0, 3, 6), None), ((0, 1, 4), None), ((0, 2, 4), 20)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 1e-2), ("bfloat16", 6e-2)])
def test_attention_in_batches_of_any_size(dtype, tolerance, starts, window, most_items, monkeypatch):
    for module in (batching, context):
        monkeypatch.setattr(module, "most_items", lambda _: most_items)
    build, backend = attention_layer(starts, window), ReferenceBackend(DEVICE, dtype, CAPACITY, Single(), 1)
    ours = logits_of(backend.prepare(built(build, backend, dtype, dtype)).run, STEPS)
    np.testing.assert_allclose(ours, logits_of(on_cpu(build, dtype), STEPS), atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("half", [0, 1])
def test_a_nan_reaches_its_own_sequence_and_no_other(dtype, half):
    """Or the engine would go on with wrong tokens, rather than report the fault."""
    backend = ReferenceBackend(DEVICE, dtype, CAPACITY, Single(), 1)
    run = backend.prepare(built(attention_layer((0, 2)), backend, dtype, dtype)).run
    run([chunk(0, 0, 20), chunk(1, 0, 5)])
    backend._caches[0].items[3, half] = math.nan
    assert np.isnan(run([chunk(0, 20, 1)]).values).all()
    broken, sound = run([chunk(0, 21, 1), chunk(1, 5, 1)]).values
    assert np.isnan(broken).all() and np.isfinite(sound).all()
