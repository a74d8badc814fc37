"""Keeping modules' outputs during a call, whole."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.collectives.tensors import all_reduce
from shardwise.global_tensor.slicing import as_summand, take
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.ranges import Ranges
from shardwise.sharding.regions import extent, owner_of

_Layout = tuple[tuple[Ranges, ...], int, bool]  # channels by rank, their number, and whether activations have them all


@contextlib.contextmanager
def capturing(
    model: nn.Module,
    names: Sequence[str],
    plan: ModulePlan | None = None,
    rank: int = 0,
    group: ProcessGroup | None = None,
) -> Iterator[dict[str, Tensor]]:
    """The first tensor that each module returns, at its first call, in the order of the calls."""
    captured: dict[str, Tensor] = {}
    split_outputs = _split_outputs(plan) if plan else {}

    recent: deque[tuple[Tensor, _Layout]] = deque(maxlen=4)  # split outputs, which a later module may be given

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if (tensor := next(tensors_in(output), None)) is None:
            return
        layout = split_outputs.get(name)
        channels = tensor
        if layout is None and not _has_matrices(module) and (inherited := _inherited(recent, args, tensor)):
            channels, layout = inherited
        if layout:
            recent.append((channels, layout))
        if name in names and name not in captured:
            whole = _gathered(channels, layout, rank, group) if group and layout else channels
            by_head = whole if channels is tensor else whole.unflatten(-1, (-1, tensor.shape[-1]))
            captured[name] = by_head.detach().clone()

    with contextlib.ExitStack() as hooks:
        for name in {*names, *split_outputs}:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(keep, name)))
        yield captured


def _has_matrices(module: nn.Module) -> bool:
    return any(each.ndim > 1 for each in module.parameters())


def _inherited(recent: Iterable[tuple[Tensor, _Layout]], args: Any, output: Tensor) -> tuple[Tensor, _Layout] | None:
    """An activation or a per-head norm keeps the channels of the split tensor that it is given."""
    x = next(tensors_in(args), None)
    if x is None or x.shape != output.shape or not x.is_contiguous():
        return None
    for split, layout in recent:
        if x.data_ptr() == split.data_ptr() and x.numel() == split.numel():
            if x.shape == split.shape:
                return output, layout
            if x.shape[:-2] == split.shape[:-1]:
                return output.flatten(-2), layout
    return None


def _gathered(tensor: Tensor, layout: _Layout, rank: int, group: ProcessGroup) -> Tensor:
    by_rank, size, is_full_width = layout
    own = take(tensor, -1, by_rank[rank]) if is_full_width else tensor
    return all_reduce(group, as_summand(own, -1, by_rank, rank, size))


def _split_outputs(plan: ModulePlan) -> dict[str, _Layout]:
    outputs = {}
    for region in plan.regions.values():
        rows = {owner_of(name) for name in region.styled("row")}
        for name, split in region.styled("column").items():
            if owner_of(name) not in rows:  # experts hold both, and return a sum
                outputs[owner_of(name)] = split.ranges, plan.weights[name].shape[split.axis], region.full_width
        outputs |= {name: (by_rank, extent(by_rank), region.full_width) for name, by_rank in region.norms.items()}
    return outputs
