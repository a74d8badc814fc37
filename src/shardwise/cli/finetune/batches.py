"""Which lines a step trains on, and which of their sequences each replica runs."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardwise.cli.finetune.token_file import Packed

_IGNORED = -100  # transformers' label for a token outside the loss


def lines_by_step(lines: int, batch_size: int, seed: int, first_step: int) -> Iterator[list[int]]:
    """Endless. An epoch's last batch may be smaller. The order depends on nothing but these arguments."""
    starts = range(0, lines, batch_size)
    first_epoch, done = divmod(first_step, len(starts))
    for epoch in itertools.count(first_epoch):
        order = np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(lines)  # no NumPy release changes it
        for start in starts[done if epoch == first_epoch else 0 :]:
            yield order[start : start + batch_size].tolist()


def micro_batches(
    sequences: list[Packed], size: int, replica: int, replicas: int, unit: int = 1
) -> list[dict[str, Tensor]]:
    """Dealt out by length, which evens out the replicas' work and keeps padding short. A replica may get none."""
    own = sorted(sequences, key=len, reverse=True)[replica::replicas]
    own += [np.array([~0])] * (-len(own) % unit)  # a grid's rows must divide; one untrained token changes nothing
    return [_padded(own[start : start + size]) for start in range(0, len(own), size)]


def _padded(sequences: list[Packed]) -> dict[str, Tensor]:
    rows = [torch.from_numpy(each).long() for each in sequences]
    packed = pad_sequence(rows, batch_first=True, padding_value=~0)
    return {
        "input_ids": packed.where(packed >= 0, ~packed),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        "labels": packed.where(packed >= 0, _IGNORED),
    }
