"""Running the cuda backend on a GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import pytest
import torch

import support.interpreter  # noqa: F401
from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.interface import Capacity
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.backends.sampling import Pick
from shardwise.distributed.collectives.communicator import Alone, ThroughHost
from shardwise.distributed.collectives.subgroups import Single
from support.backends import built, cpu_backend, logits_of, on_reference

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
BACKENDS = ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
CAPACITY = Capacity(step_tokens=300, step_outputs=300, cache_blocks=30, context=480)


def on_ranks(tp):
    """Options of LLM."""
    return {"devices": [DEVICE] * tp, "backend": "cuda", "kv_cache_tokens": 4096}


def gpu_of(capability=90, processors=8):
    return CudaDevice.of(DEVICE) if DEVICE != "cpu" else CudaDevice(torch.device("cpu"), capability, processors)


def backend_named(name, capacity=CAPACITY, group=None, dtype="float32", threads=1):
    if name == "cuda":
        return CudaBackend(gpu_of(processors=3), ThroughHost(group) if group else Alone(), dtype, capacity)
    if name == "cpu":
        return cpu_backend(dtype, threads, capacity, group)
    return ReferenceBackend("cpu", dtype, capacity, group or Single(), 1)


def runner_of(backend, build, dtype="float32"):
    """Any backend's `run`, which on cuda gives only captures and shared rows."""
    return backend.prepare(built(build, backend, dtype, dtype)).run


def run_on_both(build, steps, dtype, on=None, capacity=CAPACITY):
    """As in `support.backends`: our results and the reference's, which holds the same weights in float32."""
    backend = CudaBackend(on or gpu_of(), Alone(), dtype, capacity)
    queue = _without_sampling(backend, built(build, backend, dtype, dtype))
    results = [
        queue.run(c, picks=[Pick()] * sum(each.outputs for each in c)).logits.float().cpu().numpy().copy()
        for c in steps
    ]
    return np.concatenate(results), logits_of(on_reference(build, dtype, capacity), steps)


def _without_sampling(backend, forward):
    queue = backend.prepare(forward, [range(1)], 0)
    sampler = queue.sampler
    queue.sampler = lambda *_: None
    queue.sampler.sampled = sampler.sampled
    return queue
