"""What happens to an operation that has no rule: it runs on the whole tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardwise.parts.adjoints import averaged
from shardwise.parts.agreement import agree, check_affordable
from shardwise.parts.calls import Call
from shardwise.parts.marks import Part, Unmarked, as_local, mapped, mark, placement
from shardwise.parts.metrics import ledger
from shardwise.parts.parameters import split_of
from shardwise.parts.placements import Rows, Slices
from shardwise.parts.scope import scope
from shardwise.parts.totals import Total

MIXING = {"matmul", "__matmul__", "mm", "einsum", "cdist", "linear", "outer", "inner", "tensordot", "cov", "corrcoef"}
# Their rules cover every other axis, so here they run along the rows.
_ALONG = {"softmax", "log_softmax", "cumsum", "cumprod", "sort", "topk", "roll", "flip", "normalize"}
_PICKING = {"__getitem__", "chunk", "split", "narrow", "index_select", "masked_select", "cat", "flatten", "reshape"}
_WITH_ATTRIBUTES = {"__reduce_ex__"}  # it would copy the placement too


@dataclass
class Gathered:
    """A part's whole tensor, and the versions of the two at which they agreed."""

    whole: Tensor
    versions: tuple[int, int]
    node: Any  # the whole's in autograd's graph, at that time

    @staticmethod
    def of(part: Tensor, whole: Tensor) -> "Gathered":
        return Gathered(whole, (_version(part), _version(whole)), whole.grad_fn)


@dataclass(frozen=True)
class View:
    """The placement of a view of a gathered tensor. A change to it must reach the part, and one to the part must
    reach it, as between views in one process."""

    part: Tensor
    gathered: Gathered
    as_piece: Rows | Total | None = None  # what it is to a micro-batch's loss
    lines = ()

    def whole_shape(self, shape: Sequence[int]) -> list[int]:
        return list(shape)

    def refresh(self, operation: str) -> None:
        with Unmarked(self.part):
            if _version(self.part) != self.gathered.versions[0]:
                self.gathered.whole.copy_(_gather(self.part, operation))
                self._note_agreement()

    def write_back(self, is_changed: bool) -> None:
        with Unmarked(self.part):
            if is_changed or _version(self.gathered.whole) != self.gathered.versions[1]:
                # A function such as `nn.init.normal_` turns gradients off itself.
                with torch.set_grad_enabled(self.gathered.whole.grad_fn is not self.gathered.node):
                    self.part.copy_(placement(self.part).take(self.gathered.whole))
                self._note_agreement()

    def _note_agreement(self) -> None:
        vars(self.gathered).update(vars(Gathered.of(self.part, self.gathered.whole)))


def known_whole(part: Tensor) -> Gathered | None:
    known: Gathered | None = part.__dict__.get("_known_whole")
    is_current = known and known.versions == (_version(part), _version(known.whole))
    return known if known and is_current and known.whole.requires_grad == part.requires_grad else None


def keep_whole(result: Any, call: Call, operands: Sequence[Tensor]) -> None:
    """Masks and labels that are made from a batch's own stay known in full, so reading them needs no other rank.

    Models make their masks in an order that differs between processes, such as that of a set.
    """
    wholes = {id(each): known.whole for each in operands if (known := known_whole(each))}
    if len(wholes) < len(operands) or type(placement(result)) is not Rows or call.is_in_place or "rand" in call.name:
        return
    with as_local():
        size = prod(placement(result).whole_shape(result.shape))
        is_derived = not result.requires_grad and not result.is_inference() and id(result) not in wholes
        if is_derived and not call.x.is_floating_point() and size <= max(map(Tensor.numel, wholes.values())) * 2:
            args, kwargs = mapped((call.args, call.kwargs), lambda each: wholes.get(id(each), each))
            vars(result)["_known_whole"] = Gathered.of(result, call.func(*args, **kwargs))


def view_of_whole(part: Tensor, operation: str) -> View:
    """`part` is unmarked."""
    if not (gathered := known_whole(part)):
        gathered = Gathered.of(part, _gather(part, operation))
        # A leaf would be kept alive by its whole's graph, and an inference tensor does not count its changes.
        if type(placement(part)) is Rows and not (part.requires_grad and part.is_leaf) and not part.is_inference():
            part.__dict__["_known_whole"] = gathered
    return View(part, gathered)


def whole(tensor: Tensor) -> Tensor:
    """An ordinary tensor. Every rank makes the call."""
    if not isinstance(tensor, Part):
        return tensor
    tensor = tensor.view_as(tensor) if split_of(tensor) else tensor
    with Unmarked(tensor):
        is_divided = placement(tensor) and placement(tensor).lines
        return view_of_whole(tensor, "gathering").gathered.whole if is_divided else tensor.view_as(tensor)


def plain(tensor: Tensor) -> Tensor:
    """Without the division that a grid may add."""
    return tensor if type(tensor) is Tensor or not hasattr(tensor, "whole") else tensor.whole()


def on_wholes(call: Call, parts: Sequence[Tensor]) -> Any:
    views: dict[int, View] = {}
    for part in parts:
        if type(held := placement(part)) is View:
            views[id(part)] = held
        elif held and held.lines:
            views[id(part)] = view_of_whole(part, call.name)
            if type(held) is Rows and not scope.is_in_model:
                ledger.note_rows()

    def operand(tensor: Tensor) -> Tensor:
        if (held := placement(tensor)) is None or (not held.lines and call.name not in _WITH_ATTRIBUTES):
            return tensor
        return views[id(tensor)].gathered.whole if held.lines else tensor.view_as(tensor)

    result = call.func(*mapped(call.args, operand), **mapped(call.kwargs, operand))
    for view in views.values():
        view.write_back(call.is_in_place and call.name.startswith(("_fused_", "_amp_")))  # those count no changes
    rows = [(each, held) for each in parts if type(held := placement(each)) is Rows]

    def placed(tensor: Tensor) -> Any:
        for part in parts:
            if tensor is part or ((view := views.get(id(part))) and tensor is view.gathered.whole and call.is_in_place):
                return part
        if view := next((each for each in views.values() if _shares_memory(tensor, each.gathered.whole)), None):
            as_piece = _as_piece(tensor, call, rows) if rows and scope.piece.is_micro_batch else view.as_piece
            return mark(tensor.view_as(tensor), replace(view, as_piece=as_piece))
        if any(tensor is each for each in (*call.args, *call.kwargs.values())):  # a whole one, changed in place
            return mark(tensor, _all_rows(tensor, rows[0][1])) if rows and rows[0][1].is_piece else tensor
        if call.name.endswith(".apply") and rows and rows[0][1].line and tensor.requires_grad:
            tensor = averaged(rows[0][1].line, tensor)  # its backward may not be linear, so it needs the whole's
        return _divided_again(tensor, call, rows) if rows else tensor

    return mapped(result, placed)


def _divided_again(result: Tensor, call: Call, operands: Sequence[tuple[Tensor, Rows]]) -> Any:
    """If a result still has the batch's rows, the work that follows is divided again."""
    rows = operands[0][1]
    if result.layout != torch.strided:
        return result
    has_rows = result.ndim > 0 and result.shape[0] == rows.size
    if rows.is_piece:
        held = _as_piece(result, call, operands)
        return _own_rows(result, rows) if has_rows and type(held) is Rows else mark(result, held) if held else result
    is_worth_it = has_rows and result.ndim > 1 and result.is_floating_point()
    is_running = torch.is_grad_enabled() or scope.running  # alike when checkpointing repeats it
    return _own_rows(result, rows) if is_worth_it and is_running else result


def _as_piece(result: Tensor, call: Call, operands: Sequence[tuple[Tensor, Rows]]) -> Rows | Total | None:
    """Whether a whole result's first axis still runs over rows that have not met."""
    lead, rows = operands[0]
    axes = {each.ndim - held.axis for each, held in operands if each.ndim == lead.ndim}
    is_one_row = call.name == "unbind" or (call.name == "__getitem__" and _takes_one_row(call.args[1], rows))
    mixes = len(axes) > 1 or (len(operands) > 1 and call.name in MIXING) or call.name in _ALONG or is_one_row
    has_rows = result.ndim > 0 and (result.shape[0] == rows.size or call.name in _PICKING)
    if scope.piece.rows == 1 or (has_rows and not mixes):  # a lone row mixes with none
        return _all_rows(result, rows)
    is_reduced = not scope.runs_models_code and (mixes or rows.size not in result.shape)
    is_followed = result.requires_grad or (is_reduced and result.is_floating_point())
    return Total(None, is_reduced=is_reduced) if is_followed else None


def _takes_one_row(index: Any, rows: Rows) -> bool:
    return rows.axis == 0 and type(index[0] if isinstance(index, tuple) and index else index) is int


def _all_rows(whole: Tensor, rows: Rows) -> Rows:
    return Rows(None, 0, tuple(whole.shape[:1]) or (1,), rows.holders)


def _own_rows(whole: Tensor, rows: Rows) -> Any:
    return mark(rows.on(0).take(whole), rows.on(0))


def _gather(part: Tensor, operation: str) -> Tensor:
    held: Rows | Slices = placement(part)
    shape = held.whole_shape(part.shape)
    agree(held.lines, operation, shape)
    check_affordable(held.lines, operation, prod(shape) * part.itemsize, part.device)
    with torch.inference_mode(False), torch.enable_grad():  # a later use may need gradients and versions
        return held.gather(plain(part.clone() if part.is_inference() else part))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _shares_memory(tensor: Tensor, whole: Tensor) -> bool:
    with as_local():
        return tensor.layout == torch.strided and tensor.untyped_storage() is whole.untyped_storage()
