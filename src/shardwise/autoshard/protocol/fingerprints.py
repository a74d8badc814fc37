"""A few values of each result, by which the caller sees that all ranks have the same one.

That catches a slice or a partial sum which escapes by a path that the probe never ran.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.tensors.dtypes import Array

_SAMPLES = 1021  # a prime, so that the samples fall in different columns


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    samples: list[Array]
    tolerance: float  # ranks with different thread counts may round differently


def fingerprint(tensor: Tensor) -> Fingerprint:
    values = torch.atleast_1d(tensor.detach().real if tensor.is_complex() else tensor.detach())
    row_sums = values.sum(-1, dtype=torch.float32)
    samples = [flat[:: len(flat) // _SAMPLES | 1] for flat in (values.flatten(), row_sums.flatten())]
    tolerance = 0 if not values.is_floating_point() else 1e-3 if values.itemsize > 2 else 5e-2
    finite = [each.float().nan_to_num(0, 0, 0).cpu().numpy().astype(np.float64) for each in samples]
    return Fingerprint(tuple(tensor.shape), finite, tolerance)


def agree(first: Sequence[Fingerprint], second: Sequence[Fingerprint]) -> bool:
    if [each.shape for each in first] != [each.shape for each in second]:
        return False
    for ours, theirs in zip(first, second, strict=True):
        scale = np.abs(ours.samples[0]).max(initial=0)
        for a, b, terms in zip(ours.samples, theirs.samples, [1, *(ours.shape[-1:] or [1])], strict=True):
            if np.abs(a - b).max(initial=0) > ours.tolerance * max(scale * terms**0.5, np.abs(a).max(initial=0)):
                return False
    return True
