"""The cuda backend on `meta` tensors: models of any size, whose steps cannot read a value without an error."""

import tempfile
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from unittest.mock import patch

import torch
import triton
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.device import CudaDevice
from shardwise.backends.host_reads import HostReads
from shardwise.backends.interface import Chunk, Segment
from shardwise.config import Options
from shardwise.distributed.collectives.communicator import Alone
from shardwise.engine.model_shard import load_shards
from shardwise.host import Host
from shardwise.planning.model_config import ModelConfig


class NotReplayable(AssertionError):
    pass


class _Launches(HostReads):
    """What some work launches, in terms that two runs can be compared in."""

    def __init__(self):
        super().__init__()
        self.listed, self.made, self.given = [], {}, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.listed.append((func, self._described((args, kwargs))))
        given = set(map(_storage_of, _tensors_in((args, kwargs))))
        self.found |= len({each.device for each in _tensors_in(args) if each.ndim}) > 1  # even one that does not wait
        results = super().__torch_dispatch__(func, types, args, kwargs)
        for storage in set(map(_storage_of, _tensors_in(results))) - given:
            self.made[storage] = len(self.made)
        return results

    def launch(self, kernel, *arguments, **options):
        self.listed.append((kernel.fn.__name__, self._described((arguments, options))))

    def _described(self, arguments):
        return [self._place_of(each) if isinstance(each, torch.Tensor) else each for each in tree_leaves(arguments)]

    def _place_of(self, tensor):
        storage = _storage_of(tensor)  # a weak reference keeps any later one from having its address
        owner = f"made {self.made[storage]}" if storage in self.made else storage.cdata
        self.given.add(storage)
        return owner, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _storage_of(tensor):
    return StorageWeakRef(tensor.untyped_storage())


@contextmanager
def kernels_replaced(launch=lambda *_, **__: None):
    with patch.object(InterpretedFunction, "run", launch), patch.object(triton.JITFunction, "run", launch):
        yield


def _traced(work):
    launches = _Launches()
    try:
        with kernels_replaced(lambda *args, **options: launches.launch(*args, **options)), launches.watching():
            results = work()
    finally:
        if launches.found:
            raise NotReplayable("It waits for the device, or copies from the host's own memory.")
    return launches, results


def strict_capture(work):
    """It stands in for `capture_graph`, and fails where a real graph would fail or be silently wrong."""
    captured, results = _traced(work)

    def replay():
        again, _ = _traced(work)
        if again.given & captured.made.keys():
            raise NotReplayable("It keeps an allocation, which holds nothing until this very graph has run.")
        for then, now in zip_longest(captured.listed, again.listed):
            if then != now:
                raise NotReplayable(f"A pointer or an argument has moved, from {then} to {now}.")
        return results

    return replay


class MetaBackend(CudaBackend):
    def _capture(self):
        return strict_capture


def runner_on_meta(config, capacity, capability=90, **options):
    """That of the first rank, which holds no weights. It takes `options` of LLM."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        defaults = {"tp": 1, "devices": "cpu", "backend": "reference", "dtype": "bfloat16", "random_weights": True}
        model = ModelConfig(folder, Options(**defaults | options), Host())
        layout = model.lay_out(model.expected_weights())
    job = layout.job(replace(capacity, groups=layout.cache_groups, spread=layout.spread, state_slots=4))
    backend = MetaBackend(CudaDevice(torch.device("meta"), capability, 132), Alone(), job.dtype, job.capacity)
    [shard] = load_shards(job, 0, lambda *_: backend, on_read=lambda _: None, read=lambda pieces: iter(()))
    return backend.prepare(shard.forward, shard.vocab_ranges, 0), job.capacity


def chunk_for(capacity, tokens, start=0, outputs=1, **fields):
    tables = [list(range(-(-(start + tokens) // capacity.block_tokens)))] * len(capacity.groups)
    return Chunk([0] * tokens, start, tables, outputs, start + tokens, segments=(Segment(tokens, 0, 1),), **fields)
