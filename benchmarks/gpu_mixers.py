"""Times one layer's attention, recurrence or convolution on a GPU, in bfloat16: `python benchmarks/gpu_mixers.py`.

Each figure is the median of five replays of a CUDA graph. A single token's launches overlap with their neighbours, so
its figure is the time that the mixer adds to a layer with real matrices, which also keep its data out of the L2 cache.
"""

import statistics
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.batch import Batch, Shape, tables_of
from shardwise.backends.cuda.device import CudaDevice, capture_graph, pieces_of
from shardwise.backends.cuda.operations import CudaOperations, Workspace
from shardwise.backends.interface import (
    BLOCK_TOKENS,
    Activation,
    Attention,
    Capacity,
    Chunk,
    Convolution,
    LatentAttention,
    Norm,
    Projection,
    Recurrence,
    Rotary,
    Segment,
)
from shardwise.distributed.collectives.communicator import Alone

HIDDEN, INNER, LAYERS, PROMPT = 2048, 8192, 16, 2048
CAPACITY = Capacity(PROMPT, 256, cache_blocks=8192, context=131_072, state_slots=64)
# The sequences, the tokens of each, and its length after the step.
ONE, LONG, PREFILL = (1, 1, 256), (1, 1, 131_072), (1, PROMPT, PROMPT)


def random_matrix(backend, outputs, inputs):
    matrix = backend.matrix((outputs, inputs), [], None)
    matrix.weight.items.normal_(std=inputs**-0.5)
    return matrix


def random_cache(backend, *sizes, vectors=2):
    cache = backend.cache(*sizes, "bfloat16", vectors)
    cache.items.normal_()
    return cache


# Each gives the widths of its input and its output, the mixer, and the bytes that it moves for one sequence.
def attention(dim, backend):
    cache, rotary = random_cache(backend, 8, dim), Rotary(tuple(0.8**pair for pair in range(dim // 2)))
    layer = Attention(cache, dim, tuple(range(0, 33, 4)), (0.0,) * 32, rotary, dim**-0.5, None, None, None, None)
    return 48 * dim, 32 * dim, lambda ops, x: ops.attend(x, layer), lambda length: length * 8 * dim * 4


def latent_attention(backend):
    caches = tuple(random_cache(backend, 1, width, vectors=1) for width in (512, 64))
    matrices = random_matrix(backend, 16 * 512, 128), random_matrix(backend, 16 * 128, 512)
    rotary = Rotary(tuple(0.8**pair for pair in range(32)), interleaved=True)
    layer = LatentAttention(caches, 0, 0, 16, range(16), 128, 128, *matrices, rotary, 192**-0.5)
    latents, keys = (random_matrix(backend, PROMPT, width).weight.items for width in (512, 64))

    def mix(ops, x):
        return ops.attend_latent(x, latents[: len(x)], keys[: len(x)], layer)

    return 16 * 192, 16 * 128, mix, lambda length: length * 576 * 2


def delta_net(backend):
    ones, state, history = np.ones(32, np.float32), backend.state((32, 128, 128)), backend.state((3, 8192))
    state.values.normal_(), history.values.normal_()
    layer = Recurrence(state, tuple(range(0, 33, 2)), 128, 128, 0.02 * ones, ones, (0.0, np.inf), None)
    filters = Convolution(np.full((4, 8192), 0.5, np.float32), None, Activation("silu"), history)
    moved = 2 * (state.values[0].nbytes + history.values[0].nbytes)
    return 8192 + 64, 4096, lambda ops, x: ops.recur(ops.convolve(x, filters), x, layer), lambda _: moved


CASES = {
    "attention of Llama 8B": (partial(attention, 128), [ONE, (1, 1, 2048), LONG, (256, 1, 512), PREFILL]),
    "attention of Llama 1B": (partial(attention, 64), [ONE, (1, 1, 2048), LONG, (256, 1, 512), PREFILL]),
    "latent attention, 16 heads": (latent_attention, [ONE, (256, 1, 512), PREFILL]),
    "convolution and gated delta net, 32 heads": (delta_net, [ONE, (64, 1, 512), PREFILL]),
}


def batch_of(gpu, sequences, tokens, length):
    """Their blocks are scattered."""
    blocks = np.random.default_rng(0).permutation(CAPACITY.cache_blocks)
    tables = blocks[: sequences * pieces_of(length, BLOCK_TOKENS)].reshape(sequences, -1).tolist()
    chunks = [
        Chunk([0] * tokens, length - tokens, [table], 1, length, segments=(Segment(tokens, slot, slot),))
        for slot, table in enumerate(tables)
    ]
    shape = Shape.of(chunks)
    return Batch.of([gpu.tensor(each.astype(np.int32)) for each in tables_of(chunks, shape, CAPACITY)], shape, CAPACITY)


def graph_of(work):
    work()
    return capture_graph(None, work)


def layers(ops, x, norm, matrices, mix):
    for _, (first, last, up, gate, down) in zip(range(LAYERS), cycle(matrices)):
        y = ops.linear(ops.norm(x, norm), Projection(first))
        x = ops.add(x, ops.linear(mix(ops, y) if mix else y[:, : last.inputs], Projection(last)))
        x = ops.add(
            x, ops.linear(ops.linear(ops.norm(x, norm), Projection(up, gate, Activation("silu"))), Projection(down))
        )


def repeated(work, *arguments):
    for _ in range(LAYERS):
        work(*arguments)


def sdpa(kind, queries, keys):
    with sdpa_kernel(kind):
        torch.nn.functional.scaled_dot_product_attention(queries, keys, keys, is_causal=True, enable_gqa=True)


def prepared(gpu):
    """Each case's name, its graph, a graph whose time to subtract, the bytes that bound it, and its tensors' owner."""
    backend = CudaBackend(gpu, Alone(), "bfloat16", CAPACITY)
    workspace = Workspace(gpu, torch.bfloat16, Alone(), gpu.empty(1, dtype=torch.int32))
    norm, rows = Norm(np.ones(HIDDEN, np.float32), None, 1e-5, False), partial(gpu.empty, dtype=torch.bfloat16)
    for name, (build, steps) in CASES.items():
        inputs, outputs, mix, moved = build(backend)
        sizes = (inputs, HIDDEN), (HIDDEN, outputs), (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
        matrices = [[random_matrix(backend, *size) for size in sizes] for _ in range(2)]
        for sequences, tokens, length in steps:
            ops = CudaOperations(workspace, batch_of(gpu, sequences, tokens, length), None, False)
            label = f"{name}: {sequences} x {tokens} tokens, length {length}"
            if sequences * tokens == 1 and length <= PROMPT:
                work = partial(layers, ops, rows(1, HIDDEN).normal_(), norm, matrices)
                yield label, graph_of(partial(work, mix)), graph_of(partial(work, None)), 0, work
            else:
                work = partial(repeated, mix, ops, rows(sequences * tokens, inputs).normal_())
                yield label, graph_of(work), None, sequences * moved(length) * (tokens == 1), work
    for dim in (128, 64):
        for kind in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            work = partial(repeated, sdpa, kind, rows(1, 32, PROMPT, dim).normal_(), rows(1, 8, PROMPT, dim).normal_())
            yield f"PyTorch's {kind.name}, heads of {dim}: {PROMPT} tokens", graph_of(work), None, 0, work


def microseconds(replay):
    times = []
    for _ in range(5):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # so that the GPU is busy while the next is launched
        start.record(), replay(), stop.record(), stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e3 / LAYERS)
    return statistics.median(times)


def report(cases):
    for label, replay, baseline, moved, _ in cases:
        time = microseconds(replay) - (microseconds(baseline) if baseline else 0)
        print(f"{label:<72}{time:8.1f} us" + f"{moved / time / 1e6:7.2f} TB/s" * bool(moved), flush=True)


if __name__ == "__main__":
    report(list(prepared(CudaDevice.of("cuda:0"))))
