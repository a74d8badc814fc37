"""An activation that looks whole to a module's own forward, while each rank holds a part of one axis.

The few operations that work on a part are listed here. Any other gathers the tensor first, so a forward
that does something unforeseen loses only the saving.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from shardwise.nn.channels import take, widen
from shardwise.nn.cross_entropy import split_cross_entropy
from shardwise.nn.gradients import paired
from shardwise.nn.randomness import Streams
from shardwise.sharding.ranges import Dealer


@dataclass
class Cut:
    streams: Streams
    axis: int  # -1 for a vocabulary, and -2 for a sequence
    runs: Sequence[range]  # by rank
    gave_loss: bool = False

    @staticmethod
    def even(streams: Streams, axis: int, size: int) -> "Cut":
        return Cut(streams, axis, _even_runs(size, streams.mesh.tp))

    @property
    def own(self) -> range:
        return self.runs[self.streams.mesh.tp_rank]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    def part(self, whole: Tensor) -> Tensor:
        return take(whole, self.axis, (self.own,))

    def summed(self, partial: Tensor) -> "Sharded":
        return Sharded.of(paired(partial, self._scatter_sum, self._gather), self)

    def gathered(self, own: Tensor) -> Tensor:
        return paired(own, self._gather, self._scatter_sum)

    def _gather(self, own: Tensor) -> Tensor:
        if nccl := self.streams.mesh._nccl_for(own):
            return nccl.gather_parts(own, self.axis, list(map(len, self.runs)))
        return self.streams.mesh._sum_in_place(widen(own, self.axis, (self.own,), self.size))

    def _scatter_sum(self, partial: Tensor) -> Tensor:
        if nccl := self.streams.mesh._nccl_for(partial):
            return nccl.sum_into_parts(partial, self.axis, list(map(len, self.runs)))
        return self.part(self.streams.mesh._sum(partial)).clone(memory_format=torch.contiguous_format)


class Sharded(Tensor):
    """To autograd it is this rank's part, so that hooks on it and FSDP's functions take part in the backward pass."""

    cut: Cut
    _whole: Tensor | None = None
    _whole_version = 0

    @staticmethod
    def of(own: Any, cut: Cut) -> "Sharded":
        """Takes over `own`."""
        own.__class__, own.cut = Sharded, cut
        result: Sharded = own
        return result

    @property
    def is_overtaken(self) -> bool:
        """Whether the gathered tensor was changed in place, which leaves the part out of date."""
        return self._whole is not None and self._whole._version != self._whole_version

    def whole(self) -> Tensor:
        if self._whole is None:
            with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():  # a later use may need gradients
                self._whole = self.cut.gathered(self)
            self._whole_version = self._whole._version
        return self._whole

    def forget_whole(self) -> None:
        if not self.is_overtaken:
            self._whole = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _SAME_FOR_A_PART or (name in _CASTS and not isinstance(args[0], Sharded)):
                return func(*args, **kwargs)
            parts = [each for each in (*args, *kwargs.values()) if isinstance(each, Sharded)]
            is_plain = args and not kwargs.get("inplace") and kwargs.get("out") is None
            if (rule := _RULES.get(name)) and parts and is_plain and not any(each.is_overtaken for each in parts):
                first = parts[0] if rule is _elementwise else args[0]
                if isinstance(first, Sharded) and (result := rule(first, func, args, kwargs)) is not None:
                    return result
        args, kwargs = tree_map_only(Sharded, Sharded.whole, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def settled(value: Any) -> Any:
    """With whole tensors, but None for logits that were needed only for a loss."""

    def settle(leaf: Any) -> Any:
        if isinstance(leaf, Sharded):
            return None if leaf.cut.gave_loss and leaf._whole is None else leaf.whole()
        return leaf

    return replaced(value, settle)


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` itself, unless a leaf changes. It looks into dataclasses too."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return replace(leaf)
        if dataclasses.is_dataclass(leaf) and hasattr(leaf, "__dict__") and not hasattr(leaf, "model_type"):
            for name, each in vars(leaf).items() if not isinstance(leaf, type) else ():
                vars(leaf)[name] = replaced(each, replace)
        return leaf

    leaves = tree_leaves(value)
    visited = {id(leaf): visit(leaf) for leaf in leaves}
    return value if all(visited[id(leaf)] is leaf for leaf in leaves) else tree_map(lambda x: visited[id(x)], value)


@lru_cache(maxsize=1024)
def _even_runs(size: int, ranks: int) -> list[range]:
    return Dealer([1] * ranks).deal(size)


# Each rule runs with the parts' own shapes showing, and returns None where it does not apply.


def _shape(x: Sharded, _func: Any, args: Any, kwargs: Any) -> Any:
    sizes = list(x.shape)
    sizes[x.cut.axis] = x.cut.size
    dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
    return torch.Size(sizes) if dim is None else sizes[dim]


def _unary(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    return Sharded.of(result, x.cut) if isinstance(result, Tensor) else result


def _itself(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    """How autograd passes on what a function returns unchanged."""
    return _unary(x, func, args, kwargs) if len(args) == 2 and args[1] is x else None


def _elementwise(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    cut, operands = x.cut, [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.ndim]
    for each in operands:
        if isinstance(each, Sharded):
            if (each.cut.axis, each.cut.runs) != (cut.axis, cut.runs):
                return None
        elif x.shape[-1] == 1 or (each.ndim >= -cut.axis and each.shape[cut.axis] not in (1, cut.size)):
            return None  # only what is broadcast over channels could meet a column's output, which differs by rank

    def part(each: Any) -> Any:
        is_whole = isinstance(each, Tensor) and not isinstance(each, Sharded) and each.ndim >= -cut.axis
        return cut.part(each) if is_whole and each.shape[cut.axis] > 1 else each

    return _unary(x, func, list(map(part, args)), {name: part(each) for name, each in kwargs.items()})


def _dropout(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    if func is not torch.nn.functional.dropout:
        return None
    if not kwargs["training"] or not kwargs["p"]:
        return x
    with x.cut.streams.drawing(is_split=True):
        return _unary(x, func, args, kwargs)


def _statistic(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
    is_per_position = x.cut.axis == -2 and dim in (-1, x.ndim - 1) and kwargs.get("keepdim")
    return _unary(x, func, args, kwargs) if is_per_position else None


def _norm(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    return _unary(x, func, args, kwargs) if x.cut.axis == -2 and len(args) > 1 and len(args[1]) == 1 else None


def _reshape(x: Sharded, _func: Any, args: Any, kwargs: Any) -> Any:
    sizes = args[1] if len(args) == 2 and isinstance(args[1], Sequence) else args[1:]
    if x.cut.axis != -1 or kwargs or not sizes or sizes[-1] != x.cut.size:
        return None
    return Sharded.of(x.reshape(*sizes[:-1], x.shape[-1]), x.cut)


def _flatten(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    last = kwargs.get("end_dim", args[2] if len(args) > 2 else -1)
    return _unary(x, func, args, kwargs) if x.cut.axis == -1 and last not in (-1, x.ndim - 1) else None


def _index(x: Sharded, func: Any, args: Any, kwargs: Any) -> Any:
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    if x.cut.axis != -1 or not all(isinstance(each, slice) or each is ... for each in index):
        return None
    keeps_the_axis = index[-1] == slice(None) or (len(index) < x.ndim and ... not in index)
    return _unary(x, func, args, kwargs) if keeps_the_axis else None


def _cross_entropy(x: Sharded, _func: Any, args: Any, kwargs: Any) -> Any:
    target, cut = args[1], x.cut
    is_plain = (
        all(kwargs[name] is None for name in ("weight", "size_average", "reduce")) and not kwargs["label_smoothing"]
    )
    if cut.axis != -1 or x.ndim != 2 or target.shape != x.shape[:1] or target.dtype != torch.int64 or not is_plain:
        return None
    losses = split_cross_entropy(x, target, cut.streams.mesh, cut.own, cut.size, kwargs["ignore_index"])
    cut.gave_loss = True
    if kwargs["reduction"] == "mean":
        return losses.sum() / (target != kwargs["ignore_index"]).sum()
    return losses.sum() if kwargs["reduction"] == "sum" else losses


_CASTS = {"to", "type_as"}
_SAME_FOR_A_PART = {
    *("dtype", "device", "layout", "ndim", "dim", "itemsize", "is_floating_point", "is_complex", "is_cuda", "is_cpu"),
    *("is_meta", "is_nested", "is_sparse", "requires_grad", "grad_fn", "is_leaf", "register_hook", "_is_view", "_base"),
}
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "neg")
_RULES: dict[str, Callable[[Sharded, Any, Any, Any], Any]] = {
    **dict.fromkeys(["shape", "size"], _shape),
    **dict.fromkeys([*_CASTS, "float", "contiguous", "clone", "rsqrt", "sqrt", "square", "tanh"], _unary),
    **{form.format(name): _elementwise for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")},
    **dict.fromkeys(["mean", "var"], _statistic),
    **dict.fromkeys(["layer_norm", "rms_norm"], _norm),
    **dict.fromkeys(["view", "reshape"], _reshape),
    **{"view_as": _itself, "dropout": _dropout, "flatten": _flatten, "__getitem__": _index},
    "cross_entropy": _cross_entropy,
}
