"""A torch call that has a GlobalTensor among its arguments, as the rules see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardwise.global_tensor.placements import BatchShard, is_batch_shard
from shardwise.global_tensor.strides import WholeStrides
from shardwise.global_tensor.tensor import from_local, placement_of

_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


class NoRule(Exception):
    """The rule does not cover these arguments. It decides by whole shapes alone, so all ranks decide alike."""


@dataclass(slots=True)
class OpCall:
    """Its tensors are unwrapped, so they show the shapes that this rank holds."""

    name: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    x: Any  # the first shard of the kind that the rule is for
    placement: Any  # its placement

    @property
    def is_in_place(self) -> bool:
        name = self.name
        return (name[-1] == "_" and (name[-2] != "_" or name in _IN_PLACE_OPERATORS)) or bool(
            self.kwargs.get("inplace")
        )

    @property
    def verb(self) -> str:
        """The name without its in-place form: `mul` for `mul_` and `__imul__`."""
        return self.name[3:-2] if self.name in _IN_PLACE_OPERATORS else self.name.strip("_")

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    def run(self, change: Callable[[Tensor], Tensor] | None = None) -> Any:
        if change is None:
            return self.func(*self.args, **self.kwargs)
        args = [change(each) if isinstance(each, Tensor) else each for each in self.args]
        kwargs = {key: change(each) if isinstance(each, Tensor) else each for key, each in self.kwargs.items()}
        return self.func(*args, **kwargs)

    def require_one_part(self) -> None:
        """The first argument has the rows, and no other has any."""
        others = (*self.args[1:], *self.kwargs.values())
        if not self.args or self.args[0] is not self.x or any(is_batch_shard(each) for each in others):
            raise NoRule


Rule = Callable[[OpCall], Any]


def own_rows(operand: Tensor, back: int, rows: BatchShard, broadcasts: bool = True) -> Tensor:
    """This replica's shard of an operand whose rows would lie `back` axes from its end."""
    placement = operand.__dict__.get("_placement")
    if type(placement) is BatchShard:
        if operand.ndim - placement.axis == back and placement.sizes == rows.sizes and placement.group is rows.group:
            return operand
        raise NoRule
    size = operand.shape[-back] if operand.ndim >= back else 1
    if size == rows.size and operand.ndim >= back:
        return rows.on(operand.ndim - back).take(operand)
    if size == 1 and broadcasts:
        return operand
    raise NoRule


def whole_shape(tensor: Tensor) -> list[int]:
    placement = placement_of(tensor)
    return placement.whole_shape(tensor.shape) if placement else list(tensor.shape)


STRIDES = WholeStrides("_whole_strides", whole_shape, lambda shard, values: from_local(values, placement_of(shard)))
