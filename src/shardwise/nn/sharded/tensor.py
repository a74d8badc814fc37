"""The tensor itself, and the fallback that gathers it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from shardwise.distributed.rank_mesh import RankMesh
from shardwise.errors import InvalidArgument
from shardwise.nn.cuts import Cuts, common, move, shape_before
from shardwise.nn.randomness import Streams
from shardwise.parts import Part
from shardwise.parts.marks import Unmarked, mark, placement

# It takes a Sharded operand, the function and its arguments, runs under `as_parts`, and gives None if it doesn't apply.
Rule = Callable[["Sharded", Any, Any, Any], Any]
as_parts = torch._C.DisableTorchFunctionSubclass  # in it, a Sharded is just this rank's part

_CASTS = {"to", "type_as"}
_UNCOUNTED = {"data", "__set__", "requires_grad_"}  # they can change a tensor and leave its version as it was
_SAME_FOR_A_PART = {
    *("dtype", "device", "layout", "ndim", "dim", "itemsize", "is_floating_point", "is_complex", "is_cuda", "is_cpu"),
    *("is_meta", "is_nested", "is_sparse", "requires_grad", "grad_fn", "is_leaf", "register_hook", "_is_view", "_base"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}


class Sharded(Tensor):
    """To autograd it is this rank's part, so that hooks on it and FSDP's functions take part in the backward pass."""

    rules: ClassVar[dict[str, Rule]]
    streams: Streams
    cuts: Cuts
    _gathered: dict[Cuts, Tensor]  # by the cuts that are left
    _whole: Tensor | None = None  # once the model's code has had it
    _whole_version = 0
    _view_of: "tuple[Sharded, Callable[[Tensor], Tensor]] | None" = None

    @staticmethod
    def of(own: Any, cuts: Cuts, streams: Streams) -> Any:
        """Takes over `own`, which stays a plain tensor if there are no cuts."""
        if cuts and not isinstance(own, Sharded):
            own.__class__, own.cuts, own.streams, own._gathered = Sharded, cuts, streams, {}
        return own

    @property
    def mesh(self) -> RankMesh:
        return self.streams.mesh

    @property
    def is_weight(self) -> bool:
        return any(cut.is_stored for cut in self.cuts)

    @property
    def is_overtaken(self) -> bool:
        """Whether the gathered tensor was changed in place, which leaves the part out of date."""
        if self._whole is not None and self._whole._version != self._whole_version:
            return True
        return self._view_of is not None and self._view_of[0].is_overtaken

    def whole(self) -> Tensor:
        """A view's is that view of its base's, so that a change in place reaches both."""
        if self._whole is None:
            with _gathering():
                self._whole = self._view_of[1](self._view_of[0].whole()) if self._view_of else self._with_only(())
            self._whole_version = self._whole._version
        return self._whole

    def overtake(self) -> None:
        if self.is_weight:
            raise _changes_weights()
        self.whole()
        self._whole_version = -1
        if self._view_of:
            self._view_of[0].overtake()

    def forget_whole(self) -> None:
        if not self.is_overtaken:
            self._whole, self._gathered = None, {}

    def _with_only(self, kept: Cuts) -> Tensor:
        if kept == self.cuts:
            return self
        if kept not in self._gathered:
            with _gathering():
                self._gathered[kept] = move(self, self.cuts, kept)
        return self._gathered[kept]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(each, Part) for each in types):  # that class goes first, and leaves one replica's rows to us
            return NotImplemented
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs = kwargs or {}
        with as_parts():
            if name in _SAME_FOR_A_PART or (name in _CASTS and not isinstance(args[0], Sharded)):
                return func(*args, **kwargs)
            if name == "view_as" and len(args) == 2 and args[0] is args[1] and not args[0].is_overtaken:
                return Sharded.of(func(*args), args[0].cuts, args[0].streams)  # as autograd passes on an input
            parts = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Sharded)]
            _check_use(parts)
            if name in _UNCOUNTED and isinstance(args[0], Sharded):
                args[0].overtake()
            is_plain = args and parts and not kwargs.get("inplace") and kwargs.get("out") is None
            if is_plain and name in cls.rules and not any(each.is_overtaken for each in parts):
                result = cls.rules[name](parts[0], func, args, kwargs)
                if result is not None:
                    return _noting_views(result, Tensor.reshape if name == "view" else func, args, kwargs)
            args, kwargs = tree_map_only(Sharded, Sharded.whole, (args, kwargs))
            result = func(*args, **kwargs)
        if any(each.is_weight and each.is_overtaken for each in parts):
            raise _changes_weights()
        return result


def shape_of(x: Tensor) -> list[int]:
    """Under `as_parts`."""
    return shape_before(x.shape, cuts_of(x))


def cuts_of(x: Tensor) -> Cuts:
    return x.cuts if isinstance(x, Sharded) else ()


def part_for(x: Tensor, cuts: Cuts) -> Tensor:
    """Under `as_parts`. What it gathers is kept, since several matrices often take one input."""
    kept = common(cuts_of(x), cuts)
    return move(x._with_only(kept) if isinstance(x, Sharded) else x, kept, cuts)


def current(x: Tensor) -> Tensor:
    """The whole, if the part is out of date."""
    with as_parts():
        is_overtaken = isinstance(x, Sharded) and x.is_overtaken
    return _whole_of(x) if is_overtaken else x


def _whole_of(x: Any) -> Any:
    """It stays one replica's rows."""
    with Unmarked(x):
        whole = x.whole()
        return mark(whole.view_as(whole), placement(x)) if placement(x) else whole


def settled(value: Any) -> Any:
    """With whole tensors, but None for logits that were needed only for a loss."""

    def settle(leaf: Any) -> Any:
        if not isinstance(leaf, Sharded):
            return leaf
        is_spent = leaf._whole is None and any(cut.logits and cut.logits.gave_loss for cut in leaf.cuts)
        return None if is_spent else _whole_of(leaf)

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


@contextlib.contextmanager
def _gathering() -> Iterator[None]:
    """A later use may need gradients, and an inference tensor would not count its changes."""
    with as_parts(), torch.inference_mode(False), torch.enable_grad():
        yield


def _noting_views(result: Any, func: Any, args: Any, kwargs: Any) -> Any:
    rest = args[1:]

    def replay(index: int | None, whole: Tensor) -> Any:
        again = func(whole, *rest, **kwargs)
        return again if index is None else again[index]

    base = args[0]
    for index, each in enumerate(result) if type(result) in (tuple, list) else [(None, result)]:
        is_new = isinstance(each, Sharded) and isinstance(base, Sharded) and each is not base
        if is_new and each.untyped_storage() is base.untyped_storage():
            each._view_of = base, partial(replay, index)
    return result


def _check_use(parts: list[Sharded]) -> None:
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_in_function and any(each.requires_grad for each in parts):  # its backward would get only a part's gradient
        raise InvalidArgument(
            "The model passes a divided tensor to an autograd function of its own, or to reentrant checkpointing, "
            'which cannot be followed. Use mode="1d" without sequence_parallel.'
        )


def _changes_weights() -> InvalidArgument:
    return InvalidArgument(
        'The model changes a weight while it runs, or reads its .data, but has only a gathered copy. Use mode="1d".'
    )
