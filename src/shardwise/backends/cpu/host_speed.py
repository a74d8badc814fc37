"""Measuring how fast this host's cores multiply by weights that are not in any cache."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardwise import native, system
from shardwise.distributed.placement import Placement
from shardwise.host import Host

_SIDE = 1024
_MATRIX_BYTES = 2 * _SIDE * _SIDE
_BYTES_PER_THREAD, _LEAST_BYTES = 32 << 20, 256 << 20  # well beyond the last-level cache
_PROMPT_ROWS = 64
_LONG_SECONDS = 0.3  # three periods of a container's CPU quota
_SHORT_SECONDS = 0.05
_CALLS = 6  # few, since each must then wait for the interpreter's lock


class Measured(NamedTuple):
    core: float  # bytes a second that one thread reads while the others rest
    bandwidth: float  # of the slowest rank, while all are reading
    flops: float  # of the slowest rank


def measure(placements: Sequence[Placement]) -> Measured:
    """With a thread wherever these ranks will have one."""
    cpus = [member.cpus for each in placements for member in each.members]
    size = min(max(_LEAST_BYTES, _BYTES_PER_THREAD * len(cpus)), Host().free_memory()[0] // 4)
    with ThreadPoolExecutor(len(cpus), "shardwise") as threads:
        weights = list(threads.map(partial(_matrices, max(1, size // len(cpus) // _MATRIX_BYTES)), cpus))

        def slowest_rank(rows: int, seconds: float) -> float:
            rates = threads.map(partial(_weights_per_second, rows, seconds), cpus, weights)
            return min([sum(islice(rates, len(each.members))) for each in placements])

        reading, multiplying = slowest_rank(1, _LONG_SECONDS), slowest_rank(_PROMPT_ROWS, _SHORT_SECONDS)
        nearest = [each for own in weights for each in own][: _LEAST_BYTES // _MATRIX_BYTES]
        alone = (
            threads.submit(_weights_per_second, 1, _SHORT_SECONDS, cpus[0], nearest).result() if cpus[1:] else reading
        )
    return Measured(2 * alone, 2 * reading, 2 * _PROMPT_ROWS * multiplying)


def _matrices(count: int, cpus: Sequence[int]) -> list[tuple[Any, object]]:
    """Each with its memory, which is on the NUMA node of these CPUs."""
    system.pin_to(cpus)
    module, memory = native.module(), np.frombuffer(system.private_memory(count * _MATRIX_BYTES, True), np.uint8)
    memory.fill(0x3C)  # about 0.01 in bfloat16
    return [(module.Matrix(each, None, _SIDE, _SIDE, module.DType.bfloat16), each) for each in np.split(memory, count)]


def _weights_per_second(
    rows: int, seconds: float, cpus: Sequence[int], matrices: Sequence[tuple[Any, object]]
) -> float:
    system.pin_to(cpus)
    module = native.module()
    team = module.Team(1, native.wait_style(spin=False))
    program = module.Program(native.instruction_set(), object(), team, rows, rows, 0)  # it needs no group
    arrays = np.ones((2, rows, _SIDE), np.float32)
    x, out = (module.Rows.at(each.ctypes.data, rows, _SIDE) for each in arrays)
    projections = [module.Projection(matrix, None, None) for matrix, _ in matrices]
    started, done, count = time.perf_counter(), 0, 2
    while True:
        for index in range(done, done + count):
            program.linear(x, projections[index % len(projections)], out)
        program.flush()
        done += count
        if (elapsed := time.perf_counter() - started) >= seconds:
            return done * _SIDE * _SIDE / elapsed
        count = int(done / elapsed * seconds / _CALLS) + 1
