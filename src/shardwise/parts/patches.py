"""The two doors of torch through which a part would pass without its class being asked."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.parts.dispatch import dispatch
from shardwise.parts.marks import Part
from shardwise.parts.metrics import ledger
from shardwise.parts.scope import is_called_by_script

if TYPE_CHECKING:
    from shardwise.collectives.lines import Line

distributed: Any = torch.distributed
_replicas: list["Line"] = []  # those that the last batch was divided among


@functools.cache
def watch_autograd_functions() -> None:
    """Their backward pass is written for whole tensors, so they are operations that have no rule."""
    apply = vars(torch.autograd.Function)["apply"].__func__

    @functools.wraps(apply)
    def on_wholes(kind: Any, *args: Any, **kwargs: Any) -> Any:
        has_parts = any(isinstance(each, Part) for each in args) and torch._C._is_torch_function_enabled()
        if has_parts and not kind.__module__.startswith(("torch.", "shardwise.")):
            return dispatch(functools.partial(apply, kind), args, kwargs, f"{kind.__name__}.apply")
        return apply(kind, *args, **kwargs)

    torch.autograd.Function.apply = classmethod(on_wholes)  # type: ignore[assignment]


def watch_collectives(replicas: "Line") -> None:
    """See `Ledger`."""
    if not _replicas:
        distributed.all_reduce = _summing(distributed.all_reduce, op_at=1)
        distributed.reduce = _summing(distributed.reduce, op_at=2)
        for name, at in [("all_gather", 1), ("all_gather_into_tensor", 1), ("all_gather_object", 1)]:
            setattr(distributed, name, _gathering(getattr(distributed, name), at))
    _replicas[:] = [replicas]


def _spans_replicas(group: Any) -> bool:
    is_users = is_called_by_script()
    ranks = distributed.get_process_group_ranks(group or distributed.group.WORLD) if is_users else ()
    return set(_replicas[0].ranks) <= set(ranks)


def _summing(collective: Callable[..., Any], op_at: int) -> Callable[..., Any]:
    @functools.wraps(collective)
    def run(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("op", "group"), args[op_at - 1 :], strict=False)) | kwargs
        is_sum = given.get("op", distributed.ReduceOp.SUM) == distributed.ReduceOp.SUM
        is_watched = is_sum and not isinstance(tensor, Part) and _spans_replicas(given.get("group"))
        if is_watched and (own := ledger.shares(tensor.detach(), _replicas[0])) is not None:
            tensor.detach().copy_(own)
        return collective(tensor, *args, **kwargs)

    return run


def _gathering(collective: Callable[..., Any], at: int) -> Callable[..., Any]:
    @functools.wraps(collective)
    def run(*args: Any, **kwargs: Any) -> Any:
        if len(args) > at and _spans_replicas(args[at + 1] if len(args) > at + 1 else kwargs.get("group")):
            ledger.check_gathered(collective.__name__, args[at], _replicas[0])
        return collective(*args, **kwargs)

    return run
