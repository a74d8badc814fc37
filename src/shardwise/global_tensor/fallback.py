"""What happens to an operation that has no rule: it runs on the whole tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardwise.global_tensor.checks import check_affordable, check_same_op
from shardwise.global_tensor.collectives import average_gradient
from shardwise.global_tensor.metrics import metrics
from shardwise.global_tensor.op_call import STRIDES, OpCall
from shardwise.global_tensor.parameters import parameter_shard
from shardwise.global_tensor.partial_loss import Partial
from shardwise.global_tensor.placements import BatchShard, WeightShard, is_batch_shard
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.strides import laid_out, shares_memory
from shardwise.global_tensor.tensor import GlobalTensor, Unwrapped, as_local, from_local, map_tensors, placement_of

MIXING = {"matmul", "__matmul__", "mm", "einsum", "cdist", "linear", "outer", "inner", "tensordot", "cov", "corrcoef"}
# Their rules cover every other axis, so here they run along the rows.
_ALONG = {"softmax", "log_softmax", "cumsum", "cumprod", "sort", "topk", "roll", "flip", "normalize"}
_PICKING = {"__getitem__", "chunk", "split", "narrow", "index_select", "masked_select", "cat", "flatten", "reshape"}
_WITH_ATTRIBUTES = {"__reduce_ex__"}  # it would copy the placement too


@dataclass
class Gathered:
    """A shard's whole tensor, and the versions of the two at which they agreed."""

    whole: Tensor
    versions: tuple[int, int]
    node: Any  # the whole's in autograd's graph, at that time

    @staticmethod
    def of(part: Tensor, whole: Tensor) -> "Gathered":
        return Gathered(whole, (_version(part), _version(whole)), whole.grad_fn)


@dataclass(frozen=True)
class GatheredView:
    """The placement of a view of a gathered tensor. A change to it must reach the shard, and one to the shard must
    reach it, as between views in one process."""

    part: Tensor
    gathered: Gathered
    in_local_batch: BatchShard | Partial | None = None  # what it is to a micro-batch's loss
    groups = ()

    def whole_shape(self, shape: Sequence[int]) -> list[int]:
        return list(shape)

    def refresh(self, operation: str) -> None:
        with Unwrapped(self.part):
            if _version(self.part) != self.gathered.versions[0]:
                self.gathered.whole.copy_(_gather(self.part, operation))
                self._note_agreement()

    def write_back(self, is_changed: bool) -> None:
        with Unwrapped(self.part):
            if is_changed or _version(self.gathered.whole) != self.gathered.versions[1]:
                # A function such as `nn.init.normal_` turns gradients off itself.
                with torch.set_grad_enabled(self.gathered.whole.grad_fn is not self.gathered.node):
                    self.part.copy_(placement_of(self.part).take(self.gathered.whole))
                self._note_agreement()

    def _note_agreement(self) -> None:
        vars(self.gathered).update(vars(Gathered.of(self.part, self.gathered.whole)))


def known_whole(part: Tensor) -> Gathered | None:
    known: Gathered | None = part.__dict__.get("_known_whole")
    is_current = known and known.versions == (_version(part), _version(known.whole))
    return known if known and is_current and known.whole.requires_grad == part.requires_grad else None


def keep_whole(result: Any, call: OpCall, operands: Sequence[Tensor]) -> None:
    """Masks and labels that are made from a batch's own stay known in full, so reading them needs no other rank.

    Models make their masks in an order that differs between processes, such as that of a set.
    """
    wholes = {id(each): known.whole for each in operands if (known := known_whole(each))}
    if len(wholes) < len(operands) or not is_batch_shard(result) or call.is_in_place or "rand" in call.name:
        return
    with as_local():
        size = prod(placement_of(result).whole_shape(result.shape))
        is_derived = not result.requires_grad and not result.is_inference() and id(result) not in wholes
        if is_derived and not call.x.is_floating_point() and size <= max(map(Tensor.numel, wholes.values())) * 2:
            args, kwargs = map_tensors((call.args, call.kwargs), lambda each: wholes.get(id(each), each))
            vars(result)["_known_whole"] = Gathered.of(result, call.func(*args, **kwargs))


def view_of_whole(part: Tensor, operation: str) -> GatheredView:
    """`part` is unwrapped."""
    if not (gathered := known_whole(part)):
        gathered = Gathered.of(part, _gather(part, operation))
        # A leaf would be kept alive by its whole's graph, and an inference tensor does not count its changes.
        if is_batch_shard(part) and not (part.requires_grad and part.is_leaf) and not part.is_inference():
            part.__dict__["_known_whole"] = gathered
    return GatheredView(part, gathered)


def full_tensor(tensor: Tensor) -> Tensor:
    """An ordinary tensor. Every rank makes the call."""
    if not isinstance(tensor, GlobalTensor):
        return tensor
    tensor = tensor.view_as(tensor) if parameter_shard(tensor) else tensor
    with Unwrapped(tensor):
        if type(placement_of(tensor)) is GatheredView:
            placement_of(tensor).refresh("gathering")
        is_divided = placement_of(tensor) and placement_of(tensor).groups
        return view_of_whole(tensor, "gathering").gathered.whole if is_divided else tensor.view_as(tensor)


def plain(tensor: Tensor) -> Tensor:
    """Without the division that a grid may add."""
    return tensor if type(tensor) is Tensor or not hasattr(tensor, "whole") else tensor.whole()


def on_full_tensors(call: OpCall, tensors: Sequence[Tensor]) -> Any:
    views: dict[int, GatheredView] = {}
    for part in tensors:
        if type(placement := placement_of(part)) is GatheredView:
            views[id(part)] = placement
        elif placement and placement.groups:
            views[id(part)] = view_of_whole(part, call.name)
            if type(placement) is BatchShard and not scope.is_in_model:
                metrics.note_rows()

    def operand(tensor: Tensor) -> Tensor:
        if (placement := placement_of(tensor)) is None or (not placement.groups and call.name not in _WITH_ATTRIBUTES):
            return tensor
        return views[id(tensor)].gathered.whole if placement.groups else tensor.view_as(tensor)

    result = call.func(*map_tensors(call.args, operand), **map_tensors(call.kwargs, operand))
    for view in views.values():
        view.write_back(call.is_in_place and call.name.startswith(("_fused_", "_amp_")))  # those count no changes
    rows = [(each, placement) for each in tensors if type(placement := placement_of(each)) is BatchShard]

    def placed(tensor: Tensor) -> Any:
        for part in tensors:
            if tensor is part or ((view := views.get(id(part))) and tensor is view.gathered.whole and call.is_in_place):
                return part
        if view := next((each for each in views.values() if shares_memory(tensor, each.gathered.whole)), None):
            inner = _in_local_batch(tensor, call, rows) if rows and scope.batch.is_micro_batch else view.in_local_batch
            return from_local(tensor.view_as(tensor), replace(view, in_local_batch=inner))
        if any(tensor is each for each in (*call.args, *call.kwargs.values())):  # a whole one, changed in place
            return from_local(tensor, _all_rows(tensor, rows[0][1])) if rows and rows[0][1].is_local_batch else tensor
        if call.name.endswith(".apply") and rows and rows[0][1].group and tensor.requires_grad:
            # Its backward may not be linear, so it needs the whole's gradient.
            tensor = average_gradient(rows[0][1].group, tensor)
        return _divided_again(tensor, call, rows) if rows else tensor

    return map_tensors(result, placed)


def _divided_again(result: Tensor, call: OpCall, operands: Sequence[tuple[Tensor, BatchShard]]) -> Any:
    """If a result still has the batch's rows, the work that follows is divided again."""
    rows = operands[0][1]
    if result.layout != torch.strided:
        return result
    has_rows = result.ndim > 0 and result.shape[0] == rows.size
    if rows.is_local_batch:
        placement = _in_local_batch(result, call, operands)
        if has_rows and type(placement) is BatchShard:
            return _own_rows(result, rows)
        return from_local(result, placement) if placement else result
    is_worth_it = has_rows and result.ndim > 1 and result.is_floating_point()
    is_running = torch.is_grad_enabled() or scope.running  # alike when checkpointing repeats it
    return _own_rows(result, rows) if is_worth_it and is_running else result


def _in_local_batch(
    result: Tensor, call: OpCall, operands: Sequence[tuple[Tensor, BatchShard]]
) -> BatchShard | Partial | None:
    """Whether a whole result's first axis still runs over rows that have not met."""
    lead, rows = operands[0]
    axes = {each.ndim - placement.axis for each, placement in operands if each.ndim == lead.ndim}
    is_one_row = call.name == "unbind" or (call.name == "__getitem__" and _takes_one_row(call.args[1], rows))
    mixes = len(axes) > 1 or (len(operands) > 1 and call.name in MIXING) or call.name in _ALONG or is_one_row
    has_rows = result.ndim > 0 and (result.shape[0] == rows.size or call.name in _PICKING)
    if scope.batch.rows == 1 or (has_rows and not mixes):  # a lone row mixes with none
        return _all_rows(result, rows)
    is_reduced = not scope.runs_models_code and (mixes or rows.size not in result.shape)
    is_followed = result.requires_grad or (is_reduced and result.is_floating_point())
    return Partial(None, is_reduced=is_reduced) if is_followed else None


def _takes_one_row(index: Any, rows: BatchShard) -> bool:
    return rows.axis == 0 and type(index[0] if isinstance(index, tuple) and index else index) is int


def _all_rows(whole: Tensor, rows: BatchShard) -> BatchShard:
    return BatchShard(None, 0, tuple(whole.shape[:1]) or (1,), rows.holders)


def _own_rows(whole: Tensor, rows: BatchShard) -> Any:
    own = rows.on(0).take(whole)
    if rows.group and not whole.is_contiguous():
        STRIDES.note(own := own.clone(), whole)
    return from_local(own, rows.on(0))


def _gather(part: Tensor, operation: str) -> Tensor:
    placement: BatchShard | WeightShard = placement_of(part)
    shape = placement.whole_shape(part.shape)
    check_same_op(placement.groups, operation, shape)
    check_affordable(placement.groups, operation, prod(shape) * part.itemsize, part.device)
    with torch.inference_mode(False), torch.enable_grad():  # a later use may need gradients and versions
        whole = placement.gather(plain(part.clone() if part.is_inference() else part))
        if not isinstance(placement, BatchShard) or not placement.group:
            return whole
        # All ranks must come to the same views, and the largest shard tells the strides best.
        by_rank = placement.group.gather_objects(STRIDES.on_meta(part).stride())
        strides = by_rank[placement.sizes.index(max(placement.sizes))]
        return laid_out(whole, torch.empty_strided(shape, strides, device="meta"))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
