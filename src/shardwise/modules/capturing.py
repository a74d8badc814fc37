"""Keeping modules' outputs during a call, whole."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwise.collectives.group import Group
from shardwise.collectives.tensors import all_reduce
from shardwise.modules.outputs import tensors_in
from shardwise.nn.channels import count_holders, take, widen
from shardwise.sharding.plan import Plan
from shardwise.sharding.ranges import Ranges
from shardwise.sharding.regions import extent, owner_of


@contextlib.contextmanager
def capturing(
    model: nn.Module, names: Sequence[str], plan: Plan | None = None, rank: int = 0, group: Group | None = None
) -> Iterator[dict[str, Tensor]]:
    """The first tensor that each module returns, at its first call, in the order of the calls."""
    captured: dict[str, Tensor] = {}
    split_outputs = _split_outputs(plan) if plan else {}

    def keep(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        tensor = next(tensors_in(output), None)
        if name in captured or tensor is None:
            return
        if group and name in split_outputs:
            by_rank, size, is_full_width = split_outputs[name]
            own = take(tensor, -1, by_rank[rank]) if is_full_width else tensor
            holders = count_holders(by_rank, size).clamp(min=1).to(tensor.device)
            tensor = (all_reduce(group, widen(own.double(), -1, by_rank[rank], size)) / holders).to(tensor.dtype)
        captured[name] = tensor.detach().clone()

    with contextlib.ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(keep, name)))
        yield captured


def _split_outputs(plan: Plan) -> dict[str, tuple[tuple[Ranges, ...], int, bool]]:
    outputs = {}
    for region in plan._regions.values():
        rows = {owner_of(name) for name in region.styled("row")}
        for name, split in region.styled("column").items():
            if owner_of(name) not in rows:  # experts hold both, and return a sum
                outputs[owner_of(name)] = split.ranges, plan._weights[name].shape[split.axis], region.full_width
        outputs |= {name: (by_rank, extent(by_rank), region.full_width) for name, by_rank in region.norms.items()}
    return outputs
