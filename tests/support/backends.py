"""Running the same operations on the native kernels and on the reference backend."""

import numpy as np

from shardwise import native
from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.weight_layout import Arena
from shardwise.backends.interface import Capacity, Chunk
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.distributed.collectives.subgroups import Single
from shardwise.tensors.dtypes import convert
from shardwise.tensors.sources import whole

CAPACITY = Capacity(step_tokens=200, step_outputs=200, cache_blocks=30)
VOCABULARY = 200


def lone_group():
    module = native.module()
    memory = np.zeros(module.SharedGroup.bytes_needed(1) + 128, np.uint8)
    style = module.WaitStyle(spin=False, futex=True)
    return module.SharedGroup(memory[-memory.ctypes.data % 128 :], 0, 1, np.zeros(1, np.uint64), style, "portable")


def cpu_backend(dtype, threads, capacity, group):
    style = native.module().WaitStyle(spin=False, futex=True)
    return CpuBackend(dtype, capacity, group or lone_group(), threads, style, Arena())


def on_cpu(build, dtype="float32", threads=1, capacity=CAPACITY, group=None):
    """`build(backend, matrix)` returns a forward function, and this the `run` of its model runner."""
    return _prepared(build, cpu_backend(dtype, threads, capacity, group), dtype, dtype)


def on_reference(build, dtype="float32", capacity=CAPACITY):
    """With the same rounded weights."""
    return _prepared(build, ReferenceBackend("cpu", "float32", capacity, Single(), 1), dtype, "float32")


def _prepared(build, backend, dtype, held):
    return backend.prepare(built(build, backend, dtype, held)).run


def built(build, backend, dtype, held):
    """The forward, with seeded weights that are rounded to `dtype` and given to the backend as `held`."""
    generator = np.random.default_rng(0)

    def matrix(rows, columns, bias=False, scale=None):
        weight = convert(generator.normal(0, scale or columns**-0.5, (rows, columns)), dtype)
        pieces = np.array_split(convert(weight, held), 3)
        return backend.matrix((rows, columns), pieces, generator.random(rows, np.float32) if bias else None)

    return build(backend, matrix)


def logits_of(run, steps):
    return np.concatenate([run(chunks, False)[0].copy() for chunks in steps])


def run_on_both(build, steps, dtype, threads=1):
    return [logits_of(run, steps) for run in (on_cpu(build, dtype, threads), on_reference(build, dtype))]


def steps_of(*sizes):
    return [[Chunk(list(range(size)), 0, [list(range(13))], size)] for size in sizes]


def held(backend, tensor, columns=None, bias=None):
    rows, all_columns = whole(tensor.shape)
    arrangement = tensor.arrange(columns or all_columns)
    return backend.quantized_matrix(
        tensor.shape[0], tensor.quant_format, arrangement, tensor.pieces(rows, arrangement), bias
    )
