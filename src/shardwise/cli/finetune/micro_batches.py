"""Dividing a step's sequences among the replicas, and each replica's among its forward passes."""

import heapq
from collections.abc import Sequence
from typing import Any

import torch

from shardwise.cli.finetune.job import FinetuneRequest
from shardwise.cli.finetune.token_file import Packed
from shardwise.nn.chunked_loss import IGNORED
from shardwise.nn.mesh_state import mesh_state_of
from shardwise.train.packing import Batch, Example, SequenceLosses


def micro_batch_tokens(request: FinetuneRequest) -> int:
    """More than 1,024 make a CPU no faster. Whoever recomputes activations is short of memory."""
    most = 512 if request.execution.activation_checkpointing else 1024
    return min(most, request.hparams.max_length or most)


class MicroBatches:
    def __init__(self, model: Any, request: FinetuneRequest) -> None:
        size = request.execution.micro_batch_size
        self.losses, self.mesh = SequenceLosses(model), mesh_state_of(model).mesh
        self._size = size or (None if self.losses.packs else max(2, self.mesh.grid.rows))
        self._tokens = micro_batch_tokens(request)

    def own(self, groups: Sequence[Sequence[Packed]]) -> list[Batch]:
        """This replica's, which may be none. A group stays together, and a batch lists its groups under "groups"."""
        lengths, mesh = [sum(map(len, group)) for group in groups], self.mesh
        if self._size:  # dealt out by length, which evens out the replicas' work and keeps padding short
            order = sorted(range(len(groups)), key=lambda at: -lengths[at])[mesh.dp_rank :: mesh.dp]
            size = max(1, self._size // max(map(len, groups), default=1))
            passes = [order[start : start + size] for start in range(0, len(order), size)]
        else:
            least = 1 if mesh.pp == 1 else 2 * mesh.pp  # or the stages would mostly wait for each other
            passes = even_bins(lengths, self._tokens, least * mesh.dp, mesh.dp)[mesh.dp_rank :: mesh.dp]
        examples = ([_example(sequence) for at in each for sequence in groups[at]] for each in passes)
        return [self.losses.batch(own) | {"groups": each} for own, each in zip(examples, passes, strict=True)]


def even_bins(lengths: Sequence[int], capacity: int, least: int, multiple: int) -> list[list[int]]:
    """The indices in bins of about equal sums, the fullest first. Only a lone item exceeds the capacity."""
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    count = max(least, -(-sum(min(each, capacity) for each in lengths) // (capacity * multiple)) * multiple)
    while True:
        bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
        for at in order:
            total, number, items = bins[0]
            heapq.heapreplace(bins, (total + lengths[at], number, [*items, at]))
        if all(total <= capacity or len(items) == 1 for total, _, items in bins):
            return [items for _, _, items in sorted(bins, reverse=True) if items]
        count += multiple * max(1, count // (8 * multiple))


def _example(sequence: Packed) -> Example:
    packed = torch.from_numpy(sequence).long()
    return Example(packed.where(packed >= 0, ~packed), packed.where(packed >= 0, IGNORED))
