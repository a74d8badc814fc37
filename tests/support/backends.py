"""Running the same operations on the native kernels and on the reference back end."""

import numpy as np

from shardwise import native
from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.packing import Arena
from shardwise.backends.interface import Capacity, Chunk
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.checkpoint.dtypes import convert
from shardwise.checkpoint.tensors import whole

CAPACITY = Capacity(step_tokens=200, step_outputs=200, cache_blocks=30)
WORDS = 200


def run_on_both(build, steps, dtype, threads=1):
    """`build(backend, matrix)` returns a forward function. The reference holds the same rounded weights."""
    module = native.module()
    style = module.WaitStyle(spin=False, futex=True)
    memory = np.zeros(module.SharedGroup.bytes_needed(1) + 128, np.uint8)
    group = module.SharedGroup(memory[-memory.ctypes.data % 128 :], 0, 1, np.zeros(1, np.uint64), style, "portable")
    cpu, reference = (
        CpuBackend(dtype, CAPACITY, group, threads, style, Arena()),
        ReferenceBackend("cpu", "float32", CAPACITY, group, 1),
    )
    results = []
    for backend, held in [(cpu, dtype), (reference, "float32")]:
        generator = np.random.default_rng(0)

        def matrix(rows, columns, bias=False, scale=None, backend=backend, held=held, generator=generator):
            weight = convert(generator.normal(0, scale or columns**-0.5, (rows, columns)), dtype)
            pieces = np.array_split(convert(weight, held), 3)
            return backend.matrix((rows, columns), pieces, generator.random(rows, np.float32) if bias else None)

        run = backend.prepare(build(backend, matrix))
        results.append(np.concatenate([run(chunks, False)[0].copy() for chunks in steps]))
    return results


def steps_of(*sizes):
    return [[Chunk(list(range(size)), 0, list(range(13)), size)] for size in sizes]


def held(backend, tensor, columns=None, bias=None):
    rows, all_columns = whole(tensor.shape)
    arrangement = tensor.arrange(columns or all_columns)
    return backend.quantized_matrix(tensor.shape[0], tensor.coding, arrangement, tensor.pieces(rows, arrangement), bias)
