"""Compiles the kernels for a GPU that need not be present: `python -m support.compiling 90`.

It makes the backend's own launches, at the sizes of large models, and prints each kernel's shared memory.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.interface import (
    Activation,
    AdaptedMatrix,
    Attention,
    Capacity,
    Chunk,
    Convolution,
    GroupNorm,
    HeadShare,
    LowRank,
    MatrixChange,
    Mlp,
    Norm,
    NormGroup,
    Projection,
    QueryScaling,
    Recurrence,
    Rotary,
    Routing,
    Segment,
)
from shardwise.backends.sampling import Pick
from shardwise.backends.sparsity import Sparsity
from shardwise.distributed.collectives.communicator import Alone
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.formats.registry import FORMATS
from shardwise.quantization.tensors import Arrangement
from support import latent
from support.quantized import KINDS

WIDTH, TREE = 2048, (-1, -1)
EVERY_STAGE = Pick(slot=0, temperature=1, top_k=5, top_p=0.9, reach=1)


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def launch(gpu, dtype, build, sizes, sparsity=None, tree=(), spread=1, fields=None):
    capacity = Capacity(256, 256, 16, context=256, sparsity=sparsity, spread=spread, state_slots=2)
    backend = CudaBackend(gpu, Alone(), dtype, capacity)
    steps = backend.prepare(build(backend), [range(WIDTH)], 0)
    for size in sizes:
        chunk = Chunk([0] * size, 0, [list(range(16))], size, parents=tree, copies=((15, 0),), **fields or {})
        steps.run([chunk._replace(segments=(Segment(size, 0, 1),))], picks=[EVERY_STAGE] * size)


def matrix(backend, kind="dense", outputs=WIDTH, shuffled=False):
    if kind == "dense":
        return backend.matrix((outputs, WIDTH), [], None)
    order = np.arange(WIDTH, dtype=np.int32)[:: -1 if shuffled else 1]
    arrangement = Arrangement(np.arange(WIDTH), order, np.arange(WIDTH // 32), None)
    scale_dtype = codes.name if (codes := FORMATS[kind].scale_codes) else "float16"
    quant_format = QuantFormat(kind, scale_dtype, shuffled, has_input_scales=bool(FORMATS[kind].targets))
    return backend.quantized_matrix(outputs, quant_format, arrangement, [], None)


def linear(kind, gated=False, shuffled=False):
    def build(backend):
        weight = matrix(backend, kind, shuffled=shuffled)
        projection = Projection(weight, weight, Activation("silu")) if gated else Projection(weight)
        return lambda ops: ops.linear(ops.embed(weight, 0), projection)

    return build


def experts(kind, has_absent=False):
    def build(backend):
        table, router, weight = matrix(backend), Projection(matrix(backend, outputs=8)), matrix(backend, kind)
        mlps = [Mlp(Projection(weight, weight, Activation("silu")), Projection(weight))] * 8
        if has_absent:
            mlps[0] = Mlp(Projection(matrix(backend, kind, 0)), Projection(backend.matrix((WIDTH, 0), [], None)))
        norm = Norm(np.ones(WIDTH, np.float32), None, 1e-5, False)

        def forward(ops):
            x = ops.norm(ops.add(ops.embed(table, 0), ops.embed(table, 0)), norm)
            return ops.experts(x, ops.linear(x, router), mlps, Routing(2))

        return forward

    return build


def adapted(backend):
    table, ones = matrix(backend), np.ones(WIDTH, np.float32)
    term = LowRank(backend.matrix((64, WIDTH), [], None), backend.matrix((WIDTH, 64), [], None), 0)
    weight = AdaptedMatrix(table, (MatrixChange(), MatrixChange((term,), ones, ones)), WIDTH)
    return lambda ops: ops.linear(ops.embed(weight, 0), Projection(weight))


def grouped_experts(backend):
    table, router = matrix(backend), Projection(matrix(backend, outputs=24))
    weight, vector = backend.matrix((WIDTH, WIDTH), [], np.ones(WIDTH, np.float32)), np.ones(24, np.float32)
    mlps = [Mlp(Projection(weight, weight, Activation("clamped_swiglu", (1.7, 7))), Projection(weight))] * 24
    routing = Routing(4, "sigmoid", True, 1e-20, 2.5, 3, 2, True, vector, vector)
    return lambda ops: ops.experts(x := ops.embed(table, 0), ops.linear(x, router), mlps, routing)


def gated_group_norm(backend):
    table, groups = matrix(backend), (NormGroup(range(WIDTH), range(WIDTH), 2 * WIDTH),)
    norm = GroupNorm(groups, np.ones(WIDTH, np.float32), 1e-5, is_split=True)
    return lambda ops: ops.multiply(ops.group_norm(x := ops.embed(table, 0), norm), x, Activation("silu"))


def convolution(backend):
    table, weight = matrix(backend), np.ones((4, WIDTH), np.float32)
    filters = Convolution(weight, weight[0], Activation("silu"), backend.state((3, WIDTH)))
    return lambda ops: ops.convolve(ops.embed(table, 0), filters)


def recurrence(key_dim, delta_rule):
    def build(backend):
        heads = (WIDTH - 2 * key_dim) // 128
        table, ones, state = matrix(backend), np.ones(heads, np.float32), backend.state((heads, key_dim, 128))
        layer = Recurrence(state, (0, heads), key_dim, 128, ones, ones, (0.0, np.inf), None if delta_rule else ones)
        return lambda ops: ops.recur(x := ops.embed(table, 0), x, layer)

    return build


def attention(dim, cache_dtype, extras=False, is_shared=False):
    def build(backend):
        heads = WIDTH // dim
        table = matrix(backend)
        norm = Norm(np.ones(dim, np.float32), None, 1e-5, False) if extras else None
        layer = Attention(
            *(backend.cache(2, dim, cache_dtype), dim, (0, heads // 2, heads), (float(extras),) * heads),
            *(Rotary((1.0,) * (dim // 2)), 0.1, 50.0 * extras or None, 4096 * extras or None, norm, norm),
            HeadShare(1, range(2, heads - 2), range(2), range(1)) if is_shared else None,
        )
        return lambda ops: ops.attend(ops.embed(table, 0), layer)

    return build


def widest_attention(cache_dtype):
    def build(backend):
        table, norm = matrix(backend), Norm(None, None, 1e-5, False)
        layer = Attention(
            *(backend.cache(2, 256, cache_dtype).widened(512), 512, (0, 2), (0.0, 0.0)),
            *(Rotary((1.0,) * 256, axes=(0, 1) * 128), 1.0, None, 4096, norm, norm),
            is_window_aligned=True,
            two_way=True,
            value_norm=norm,
            query_scaling=QueryScaling(0.1, 64),
            sinks=(0.0, 0.0),
        )
        return lambda ops: ops.attend(ops.embed(table, 0), layer)

    return build


def latent_attention(cache_dtype, indexer=None, own=None):
    build = latent.layer(20, (512, 64, 128, 128), cache_dtype, indexer, own=own, context=256)
    return lambda backend: build(backend, lambda *shape, **_: backend.matrix(shape, [], None))


def cases(capability, everything):
    """Each kernel at its largest tiles; `everything` adds the variants that differ only in arithmetic."""
    half = "float16" if capability < 80 else "bfloat16"
    yield half, linear("int4", gated=True), [1, 16, 100]
    yield half, linear({75: "q4_k", 80: "lut4", 86: "q6_k", 90: "int5"}.get(capability, "iq4_xs")), [16]
    yield half, experts("dense", has_absent=capability in (75, 90)), [16, 256]
    yield half, gated_group_norm, [1]
    yield half, adapted, [1], None, (), 1, {"adapter": 1}
    if everything or capability in (75, 120):
        yield half, grouped_experts, [1]
    yield half, convolution, [1, 100]
    yield half, recurrence(128, delta_rule=True), [1, 100]
    if everything or capability == 86:
        yield half, recurrence(256, delta_rule=False), [1, 100]
    yield half, attention(128, half), [1, 100]
    if everything or capability != 90:
        yield half, attention(256, "fp8", extras=True), [100]
        yield half, widest_attention(half), [1, 100], None, (), 1, {"shift": 1, "images": ((0, 1),)}
    if everything or capability in (75, 100):
        yield half, attention(128, half), [100], Sparsity(1, 64, 4), TREE
    if kind := {75: "int4", 80: "mxfp4", 120: "nvfp4"}.get(capability):
        yield half, experts(kind), [1, 16]
    if everything or capability == 86:  # which has the least shared memory for these tiles
        yield half, attention(128, half, is_shared=True), [100], Sparsity(1, 64, 4), TREE, 3
    yield half, latent_attention(half, (64, 128, 64)), [1, 100]
    if everything:
        yield half, latent_attention(half), [1, 100]
        yield half, latent_attention("fp8", (32, 128, 64), range(5)), [2, 100], Sparsity(1, 64, 4), TREE, 4
        yield half, latent_attention("int8", own=range(5)), [2, 100], Sparsity(1, 64, 4), TREE, 4
        yield "float32", latent_attention("float32", (64, 128, 64)), [100]
        yield half, attention(128, half, is_shared=True), [1, 100], None, (), 2
        yield half, attention(256, "fp8", extras=True, is_shared=True), [2, 100], None, TREE, 8
        for dtype in (half, "float32"):
            yield dtype, attention(128, dtype), [2, 100], None, TREE
            yield dtype, attention(128, dtype), [1, 100], Sparsity(1, 1, 1)
            for dim, cache_dtype, size in [(128, dtype, 128), (64, "int8", 16), (256, "fp8", 64), (256, "float32", 32)]:
                yield dtype, attention(dim, cache_dtype, extras=True), [100], Sparsity(size, 2, 1, 14), TREE
        for dtype in (half, "float32"):
            for kind in ("dense", *KINDS):
                is_usual = kind in ("dense", "int8", "fp8", "mxfp4", "nvfp4")
                yield dtype, linear(kind), [1, 16, 64, 100] if is_usual else [1, 100]
            yield dtype, linear("int4", gated=True, shuffled=True), [1, 16, 64, 100]
            yield dtype, widest_attention("int8"), [1, 100]
            yield dtype, widest_attention("float32"), [1, 100]
            for kind in ("int8", "mxfp4", "nvfp4"):
                yield dtype, experts(kind), [1, 16, 256]
            for dim, cache_dtype in [(64, dtype), (128, "int8"), (128, "float32"), (256, dtype), (256, "float32")]:
                yield dtype, attention(dim, cache_dtype, extras=True), [1, 100]


def main(capability, everything):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    run, compiled = triton.JITFunction.run, {}

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    torch.mm = lambda a, b, out: out
    torch.bmm = lambda a, b, out: out
    for case in cases(capability, everything):
        launch(CudaDevice(torch.device("cpu"), capability, 132), *case)
    return list(compiled.values())


if __name__ == "__main__":
    print(json.dumps([(each.name, each.metadata.shared) for each in main(int(sys.argv[1]), "all" in sys.argv)]))
