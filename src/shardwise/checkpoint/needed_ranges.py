"""Finding the byte ranges that some rows of tensors will be read from, and downloading them together.

A wrong guess costs only time, since a read downloads whatever it finds missing.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from shardwise.checkpoint.partial_file import PartialFile
from shardwise.sharding.ranges import Ranges, total_length
from shardwise.tensors.dtypes import Array
from shardwise.tensors.sources import TensorSource, whole
from shardwise.tensors.stored import StoredTensor

Need = tuple[TensorSource, Ranges | None]  # a tensor and its rows, or None for all
_PARALLEL_DOWNLOADS = 8
_SMALL_GAP = 64 << 10  # quicker to download than to skip
_MOST_SPANS = 200  # of a file, since the hub limits the rate of requests


def fetch(needs: Iterable[Need]) -> None:
    """Whole rows, even for a shard of columns: that would take a request for each row."""
    spans = defaultdict[PartialFile, list[range]](list)
    for tensor, rows in needs:
        for file, span in _spans_behind(tensor, rows):
            spans[file].append(span)
    if not (parts := [(file, part) for file, own in spans.items() for part in file.missing(_joined(own))]):
        return
    from huggingface_hub.utils.tqdm import tqdm

    bar = tqdm(total=sum(len(part) for _, part in parts), desc="Downloading shards", unit="B", unit_scale=True)
    with bar, ThreadPool(_PARALLEL_DOWNLOADS) as threads:  # unlike an executor's, they do not delay an exit
        for size in threads.imap_unordered(_download, parts):
            bar.update(size)


def _download(task: tuple[PartialFile, range]) -> int:
    file, part = task
    file.download(part)
    return len(part)


def _joined(spans: list[range]) -> list[range]:
    """In order, and with the smallest gaps closed."""
    apart = _without_gaps(sorted(spans, key=lambda span: span.start), _SMALL_GAP)
    kept = sorted(range(1, len(apart)), key=lambda at: apart[at - 1].stop - apart[at].start)[: _MOST_SPANS - 1]
    return [range(apart[first].start, apart[last - 1].stop) for first, last in pairwise([0, *sorted(kept), len(apart)])]


def _without_gaps(spans: list[range], largest: int) -> list[range]:
    joined = spans[:1]
    for span in spans[1:]:
        if span.start - joined[-1].stop <= largest:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return joined


class _Recorder:
    """Takes the place of a stored tensor's file. It notes where it is read, and gives zeros."""

    def __init__(self, file: PartialFile, extent: range) -> None:
        self.file, self.extent, self.edges = file, extent, list[int]()

    def fill(self, rows: Array, places: list[int], limit: int) -> None:
        rows.fill(0)
        self.edges += [min(places), max(places) + rows.shape[1]]


def _spans_behind(tensor: TensorSource, rows: Ranges | None) -> list[tuple[PartialFile, range]]:
    """However views and weight formats store a run of rows, it lies between its first row and its last."""
    copy, recorders = _with_recorders(tensor)
    everything = [(each.file, each.extent) for each in recorders if each.extent]
    if not everything or rows is None or total_length(rows) == tensor.shape[0]:
        return everything
    spans = []
    for run in filter(None, rows):
        try:
            with np.errstate(all="ignore"):
                for row in (run[:1], run[-1:]):
                    copy.read([(row,), *whole(tensor.shape[1:])])
        except Exception:  # zeros are not valid in every format
            return everything
        for each in recorders:
            spans += [(each.file, range(min(each.edges), max(each.edges)))] if each.edges else []
            each.edges.clear()
    return spans


def _with_recorders(tensor: TensorSource) -> tuple[TensorSource, list[_Recorder]]:
    """A deep copy, so that nothing which it computes from zeros stays in the original."""
    stored: list[StoredTensor] = []
    recorders: list[_Recorder] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            if not isinstance(each, StoredTensor) or not isinstance(each.remote, PartialFile):
                return None
            recorders.append(_Recorder(each.remote, each.extent))
            stored.append(replace(each, remote=recorders[-1]))
            return len(stored) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> StoredTensor:
            return stored[index]

    Pickler(file := io.BytesIO()).dump(tensor)
    return Unpickler(io.BytesIO(file.getvalue())).load(), recorders
