"""Running a draft head on the features of its model, with threads as ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from shardwise import native
from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.weight_layout import Arena
from shardwise.backends.interface import NO_STATE, Capacity, Chunk, Segment
from shardwise.backends.model_runner import FullVocabulary
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.config import Options
from shardwise.engine.model_shard import load_shards
from shardwise.frontend.engine_launcher import _lay_out_checkpoint
from shardwise.host import Host
from shardwise.planning.model_config import ModelConfig
from support.models import PROMPT


def layout_of(folder, draft, **options):
    return _lay_out_checkpoint(ModelConfig(folder, Options(draft=draft, **options), Host()))


class Threads:
    """Ranks within this process."""

    def __init__(self, ranks):
        self._barrier, self._parts = threading.Barrier(ranks, timeout=20), [None] * ranks

    def all_reduce(self, rank, values):
        self._parts[rank] = values.copy()
        self._barrier.wait()
        values[:] = sum(self._parts)
        self._barrier.wait()


def run_rank(job, rank, threads, backend):
    """The model's features, and the head's features and logits for them: in one chunk, and then from its cache."""
    group = SimpleNamespace(all_reduce=partial(threads.all_reduce, rank))
    backend_for = partial(ReferenceBackend, "cpu", group=group, threads=1)
    if backend == "cpu":
        module, memory = native.module(), np.zeros(native.module().SharedGroup.bytes_needed(1) + 128, np.uint8)
        style, aligned = module.WaitStyle(spin=False, futex=True), memory[-memory.ctypes.data % 128 :]
        alone = module.SharedGroup(aligned, 0, 1, np.zeros(1, np.uint64), style, "portable")
        backend_for = partial(CpuBackend, group=alone, threads=1, wait_style=style, arena=Arena())
    model, head = load_shards(job, rank, backend_for, on_read=lambda count: None)
    model_runner, head_runner = (part.backend.prepare(part.forward) for part in (model, head))
    if head.places is not None:
        head_runner = FullVocabulary(head_runner, head.places, len(head.vocab_range))
    segments = (Segment(len(PROMPT), NO_STATE, 0),)
    own, [features] = model_runner.run([Chunk(PROMPT, 0, [[1, 0]], 1, segments=segments)], False)
    own, (first, [early]) = (
        own.copy(),
        head_runner.run([Chunk(PROMPT[1:18], 0, [[1, 0]], 3, vectors=features[:17])], False),
    )
    first, (second, [late]) = (
        first.copy(),
        head_runner.run([Chunk(PROMPT[18:], 17, [[1, 0]], 3, vectors=features[17:-1])], False),
    )
    return own, np.concatenate([first, second]), features, np.concatenate([early, late])


def run_head(folder, draft, tp, backend):
    """By rank: the model's last logits, the head's last six, the model's features, and those that the head expects."""
    job = layout_of(folder, draft, tp=tp).job(Capacity(32, 8, 2, state_slots=1))
    with ThreadPoolExecutor(tp) as pool:
        by_rank = pool.map(partial(run_rank, job, threads=Threads(tp), backend=backend), range(tp))
        return [[*map(torch.tensor, each)] for each in zip(*by_rank, strict=True)]
