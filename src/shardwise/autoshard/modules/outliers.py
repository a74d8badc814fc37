"""Giving a matrix's largest inputs blocks of their own, so that they don't coarsen the rounding of their neighbours.

Encoders such as BERT have a few channels that a LayerNorm scales far above the rest. A wrong guess costs only time.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from shardwise.quantization.codes import BLOCK
from shardwise.quantization.tensors import Arrangement
from shardwise.sharding.regions import join
from shardwise.tensors.dtypes import Array

_LEAST_RATIO, _MOST_OUTLIERS = 2, 3  # of a channel's scale to the median; for each matrix


def norms_before(module: nn.Module) -> dict[str, str]:
    """For the weight of each linear layer, that of the last LayerNorm before it, if that has its width."""
    found, width, norm = {}, None, ""
    for path, each in module.named_modules():
        if isinstance(each, nn.LayerNorm) and each.weight is not None and each.weight.ndim == 1:
            width, norm = len(each.weight), join(path, "weight")
        elif isinstance(each, nn.Linear) and each.in_features == width:
            found[join(path, "weight")] = norm
    return found


def find_outliers(norm_weight: Tensor | None, inputs: int) -> list[int]:
    if norm_weight is None or len(norm_weight) != inputs or not inputs:  # one of them is sharded
        return []
    scales = norm_weight.detach().float().abs()
    largest, channels = scales.topk(min(_MOST_OUTLIERS, inputs))
    outliers: list[int] = channels[largest > _LEAST_RATIO * scales.median()].tolist()
    return outliers


def set_apart(arrangement: Arrangement, outliers: Sequence[int]) -> tuple[Arrangement, Array]:
    """Each outlier's block is held twice, once for it alone. Also gives the old block for each new one."""
    blocks, within = np.divmod(arrangement.places[list(outliers)], BLOCK)
    added = np.full((len(outliers), BLOCK), -1, np.int32)
    added[np.arange(len(outliers)), within] = outliers
    order = np.concatenate([np.where(np.isin(arrangement.order, outliers), -1, arrangement.order), added.ravel()])
    old_blocks = np.concatenate([np.arange(len(arrangement.groups)), blocks])
    return replace(arrangement, order=order, groups=arrangement.groups[old_blocks], spans=None), old_blocks
