"""Keeping modules' outputs during a call, whole."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.distributed.collectives.process_group import ProcessGroup
from shardwise.distributed.collectives.tensors import all_reduce
from shardwise.global_tensor.slicing import as_summand, take
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.ranges import Ranges
from shardwise.sharding.regions import extent, owner_of
from shardwise.tensors.module_tree import channel_axis


class _Layout(NamedTuple):
    by_rank: tuple[Ranges, ...]  # channels
    size: int
    is_full_width: bool
    axis: int = -1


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
    split_outputs = _split_outputs(model, plan) if plan else {}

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
            if x.shape[:-2] == split.shape[:-1] and layout.axis == -1:
                return output.flatten(-2), layout
    return None


def _gathered(tensor: Tensor, layout: _Layout, rank: int, group: ProcessGroup) -> Tensor:
    by_rank, size, is_full_width, axis = layout
    own = take(tensor, axis, by_rank[rank]) if is_full_width else tensor
    return all_reduce(group, as_summand(own, axis, by_rank, rank, size))


def _split_outputs(model: nn.Module, plan: ModulePlan) -> dict[str, _Layout]:
    outputs = {}
    for region in plan.regions.values():
        for name, split in region.styled("column").items():
            if (site := owner_of(name)) in region.split_outputs:
                size, axis = plan.weights[name].shape[split.axis], channel_axis(model.get_submodule(site))
                outputs[site] = _Layout(split.ranges, size, region.full_width, axis)
        outputs |= {name: _Layout(each, extent(each), region.full_width) for name, each in region.norms.items()}
    return outputs
