"""A module on a backend's kernels, in the test's own process."""

from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.planner import Planner
from shardwise.backends.interface import Capacity
from shardwise.config import Options
from shardwise.tensors.dtypes import dtype_name
from support.cuda import backend_named


def kernels_of(backend, dtype="float32", threads=1):
    return backend_named(backend, Capacity(8, 1, 0), dtype=dtype, threads=threads).for_tensors()


def filled(whole, quantize=None, backend="cpu", in_engine=False, dense=()):
    skeleton = Skeleton.of(whole, "auto", quantize)
    plan = Planner(skeleton.module, skeleton.quantized, Options()).plan(1)
    kernels = kernels_of(backend, dtype_name(next(whole.parameters()).dtype))
    return skeleton.fill(plan, 0, "cpu", None, lambda _: None, kernels=kernels, in_engine=in_engine, dense=dense)
