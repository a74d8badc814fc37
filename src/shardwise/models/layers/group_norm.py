"""RMSNorms over groups of columns, such as heads. The ranks all-reduce only if they split a group."""

from collections.abc import Sequence

import numpy as np

from shardwise.backends.interface import GroupNorm, Norm, NormGroup
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import NormSpec
from shardwise.sharding.tensor_plan import TensorPlan


def splits_groups(columns: Sequence[range], size: int) -> bool:
    """`columns` has each rank's."""
    return any(run.start % size or run.stop % size for run in columns if run)


def split_group_norm(splitter: Splitter, norm: NormSpec, width: int, columns: Sequence[range]) -> None:
    """The ranks' columns ascend, and may overlap."""
    assert norm.weight
    splitter.tensors[norm.weight] = TensorPlan((width,), {0: indices_of(columns)})


def load_group_norm(loader: WeightLoader, *norms: tuple[NormSpec, int]) -> GroupNorm:
    """Of norms whose columns lie side by side, each with the size of its groups."""
    plans = [(loader.planned[norm.weight or ""], size) for norm, size in norms]
    runs = [([run for [run] in plan.splits[0]], plan.shape[0], size) for plan, size in plans]
    is_split = any(splits_groups(columns, size) for columns, _, size in runs)
    groups, place = [], 0
    for columns, width, size in runs:
        own, given = columns[loader.rank], max((run.stop for run in columns[: loader.rank] if run), default=0)
        for first in range(0, width, size):
            held = range(max(own.start, first), min(own.stop, first + size))
            if held or is_split:
                local = range(place, place + len(held))
                groups.append(NormGroup(local, local[max(0, given - held.start) :] if is_split else local, size))
                place = local.stop
    [epsilon] = {norm.epsilon for norm, _ in norms}
    weight = np.concatenate([loader.vector(norm.weight or "") + norm.weight_offset for norm, _ in norms])
    return GroupNorm(tuple(groups), weight, epsilon, is_split)


def head_norm(norm: Norm, heads: int, head_dim: int) -> GroupNorm:
    """The same RMSNorm for each of a rank's heads."""
    runs = (range(head * head_dim, (head + 1) * head_dim) for head in range(heads))
    weight = np.tile(np.ones(head_dim, np.float32) if norm.weight is None else norm.weight, heads)
    return GroupNorm(tuple(NormGroup(run, run, head_dim) for run in runs), weight, norm.epsilon, is_split=False)
