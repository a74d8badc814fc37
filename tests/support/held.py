"""A module on a backend's kernels, in the test's own process."""

import numpy as np

from shardwise import native
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.planner import Planner
from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.weight_layout import Arena
from shardwise.backends.interface import Capacity
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.config import Options
from shardwise.tensors.dtypes import dtype_name


def kernels_of(backend, dtype="float32", threads=1):
    capacity, module = Capacity(8, 1, 0), native.module()
    style = module.WaitStyle(spin=False, futex=True)
    memory = np.zeros(module.SharedGroup.bytes_needed(1) + 128, np.uint8)
    memory = memory[-memory.ctypes.data % 128 :]
    group = module.SharedGroup(memory, 0, 1, np.zeros(1, np.uint64), style, native.instruction_set())
    if backend == "cpu":
        return CpuBackend(dtype, capacity, group, threads, style, Arena()).for_tensors()
    return ReferenceBackend("cpu", dtype, capacity, group, threads).for_tensors()


def filled(whole, quantize=None, backend="cpu", in_engine=False):
    skeleton = Skeleton.of(whole, "auto", quantize)
    plan = Planner(skeleton.module, skeleton.quantized, Options()).plan(1)
    kernels = kernels_of(backend, dtype_name(next(whole.parameters()).dtype))
    return skeleton.fill(plan, 0, "cpu", None, lambda _: None, kernels=kernels, in_engine=in_engine)
