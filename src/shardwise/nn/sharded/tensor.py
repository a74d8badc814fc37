"""The tensor itself, and the fallback that gathers it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from shardwise.distributed.rank_mesh import RankMesh
from shardwise.errors import InvalidArgument
from shardwise.global_tensor import GlobalTensor, as_local
from shardwise.global_tensor.scope import is_called_by_internals
from shardwise.global_tensor.strides import WholeStrides, laid_out
from shardwise.global_tensor.tensor import Unwrapped, from_local, placement_of
from shardwise.global_tensor.torch_ops import METADATA, name_of
from shardwise.nn.randomness import RngTracker
from shardwise.nn.sharded.placements import Shard, Shards, common, full_shape, redistribute

# It takes a ShardedTensor, the function and its arguments, runs under `as_local`, and gives None if it doesn't apply.
Rule = Callable[["ShardedTensor", Any, Any, Any], Any]

_CASTS = {"to", "type_as"}
_UNCOUNTED = {"data", "__set__", "requires_grad_"}  # they can change a tensor and leave its version as it was
_SAME_FOR_A_SHARD = METADATA | {"requires_grad", "grad_fn", "register_hook", "_is_view", "_base", "new_full"}


class ShardedTensor(Tensor):
    """To autograd it is this rank's shard, so that hooks on it and FSDP's functions take part in the backward pass."""

    rules: ClassVar[dict[str, Rule]]
    rng: RngTracker
    shards: Shards
    _gathered: dict[Shards, Tensor]  # by the shards that are left
    _whole: Tensor | None = None  # once the model's code has had it
    _whole_version = 0
    _view_of: "tuple[ShardedTensor, Callable[[Tensor], Tensor]] | None" = None

    @staticmethod
    def from_local(own: Any, shards: Shards, rng: RngTracker) -> Any:
        """Takes over `own`, which stays a plain tensor if there are no shards."""
        if shards and not isinstance(own, ShardedTensor):
            own.__class__, own.shards, own.rng, own._gathered = ShardedTensor, shards, rng, {}
        return own

    def like(self, own: Any, shards: Iterable[Shard] | None = None) -> Any:
        """Another tensor of this mesh, by default sharded as this one is."""
        return ShardedTensor.from_local(own, self.shards if shards is None else tuple(shards), self.rng)

    @property
    def mesh(self) -> RankMesh:
        return self.rng.mesh

    @property
    def is_weight(self) -> bool:
        return any(shard.is_stored for shard in self.shards)

    @property
    def has_single_index(self) -> bool:
        return any(len(shard.own) == 1 for shard in self.shards)

    @property
    def is_stale(self) -> bool:
        """Whether the gathered tensor was changed in place, which leaves the shard out of date."""
        if self._whole is not None and self._whole._version != self._whole_version:
            return True
        return self._view_of is not None and self._view_of[0].is_stale

    def whole(self) -> Tensor:
        """A view's is that view of its base's, so that a change in place reaches both."""
        if self._whole is None:
            with _gathering():
                if self._view_of:
                    self._whole = self._view_of[1](self._view_of[0].whole())
                elif self.has_single_index:
                    self._whole = laid_out(self._with_only(()), STRIDES.on_meta(self))
                else:
                    self._whole = self._with_only(())
            self._whole_version = self._whole._version
        return self._whole

    def mark_stale(self) -> None:
        if self.is_weight:
            raise _changes_weights()
        self.whole()
        self._whole_version = -1
        if self._view_of:
            self._view_of[0].mark_stale()

    def forget_whole(self) -> None:
        if not self.is_stale:
            self._whole, self._gathered = None, {}

    def _with_only(self, kept: Shards) -> Tensor:
        if kept == self.shards:
            return self
        if kept not in self._gathered:
            with _gathering():
                self._gathered[kept] = redistribute(self, self.shards, kept)
        return self._gathered[kept]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # That class goes first, and leaves one replica's rows to us.
        if any(issubclass(each, GlobalTensor) for each in types):
            return NotImplemented
        name, kwargs = name_of(func), kwargs or {}
        with as_local():
            if name in _SAME_FOR_A_SHARD or (name in _CASTS and not isinstance(args[0], ShardedTensor)):
                return func(*args, **kwargs)
            if name == "shape" and is_called_by_internals():  # checkpointing compares it with the saved shard's
                return func(*args)
            if name == "view_as" and len(args) == 2 and args[0] is args[1] and not args[0].is_stale:
                return args[0].like(func(*args))  # as autograd passes on an input
            parts = [each for each in tree_leaves((args, kwargs)) if isinstance(each, ShardedTensor)]
            if name not in ("shape", "size", "stride", "is_contiguous"):  # they read no values
                _check_use(parts)
            if name in _UNCOUNTED and isinstance(args[0], ShardedTensor):
                args[0].mark_stale()
            is_plain = args and parts and not kwargs.get("inplace") and kwargs.get("out") is None
            if is_plain and name in cls.rules and not any(each.is_stale for each in parts):
                result = cls.rules[name](parts[0], func, args, kwargs)
                if result is not None:
                    func = Tensor.reshape if name == "view" else func
                    return _noting_views(_with_strides_of_whole(result, func, args, kwargs, parts), func, args, kwargs)
            args, kwargs = tree_map_only(ShardedTensor, ShardedTensor.whole, (args, kwargs))
            result = func(*args, **kwargs)
        if any(each.is_weight and each.is_stale for each in parts):
            raise _changes_weights()
        return result


def shape_of(x: Tensor) -> list[int]:
    """Under `as_local`."""
    return full_shape(x.shape, shards_of(x))


def shards_of(x: Tensor) -> Shards:
    return x.shards if isinstance(x, ShardedTensor) else ()


STRIDES = WholeStrides("_unsharded_strides", shape_of, lambda x, own: x.like(own) if shards_of(x) else own)


def local_shard(x: Tensor, shards: Shards) -> Tensor:
    """Under `as_local`. What it gathers is kept, since several matrices often take one input."""
    kept = common(shards_of(x), shards)
    return redistribute(x._with_only(kept) if isinstance(x, ShardedTensor) else x, kept, shards)


def up_to_date(x: Tensor) -> Tensor:
    """The whole, if the shard is out of date."""
    with as_local():
        is_stale = isinstance(x, ShardedTensor) and x.is_stale
    return _whole_of(x) if is_stale else x


def _whole_of(x: Any) -> Any:
    """It stays one replica's rows."""
    with Unwrapped(x):
        whole = x.whole()
        return from_local(whole.view_as(whole), placement_of(x)) if placement_of(x) else whole


def full_tensors(value: Any) -> Any:
    """With whole tensors, but None for logits that were needed only for a loss."""

    def settle(leaf: Any) -> Any:
        if not isinstance(leaf, ShardedTensor):
            return leaf
        is_spent = leaf._whole is None and any(shard.logits and shard.logits.gave_loss for shard in leaf.shards)
        return None if is_spent else _whole_of(leaf)

    return map_nested(value, settle)


def map_nested(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` itself, unless a leaf changes. It looks into dataclasses too."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return replace(leaf)
        if dataclasses.is_dataclass(leaf) and hasattr(leaf, "__dict__") and not hasattr(leaf, "model_type"):
            for name, each in vars(leaf).items() if not isinstance(leaf, type) else ():
                vars(leaf)[name] = map_nested(each, replace)
        return leaf

    leaves = tree_leaves(value)
    visited = {id(leaf): visit(leaf) for leaf in leaves}
    return value if all(visited[id(leaf)] is leaf for leaf in leaves) else tree_map(lambda x: visited[id(x)], value)


@contextlib.contextmanager
def _gathering() -> Iterator[None]:
    """A later use may need gradients, and an inference tensor would not count its changes."""
    with as_local(), torch.inference_mode(False), torch.enable_grad():
        yield


def _with_strides_of_whole(result: Any, func: Any, args: Any, kwargs: Any, parts: list[ShardedTensor]) -> Any:
    has_tensors = isinstance(result[0] if type(result) in (tuple, list) and result else result, Tensor)
    thin = [each for each in parts if each.has_single_index] if has_tensors else []
    if not thin or STRIDES.decides_alike(name_of(func), args[0], thin):
        return result
    return STRIDES.follow(result, func, args, kwargs)


def _noting_views(result: Any, func: Any, args: Any, kwargs: Any) -> Any:
    rest = args[1:]

    def replay(index: int | None, whole: Tensor) -> Any:
        again = func(whole, *rest, **kwargs)
        return again if index is None else again[index]

    base = args[0]
    for index, each in enumerate(result) if type(result) in (tuple, list) else [(None, result)]:
        is_new = isinstance(each, ShardedTensor) and isinstance(base, ShardedTensor) and each is not base
        if is_new and each.untyped_storage() is base.untyped_storage():
            each._view_of = base, partial(replay, index)
    return result


def _check_use(parts: list[ShardedTensor]) -> None:
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_in_function and any(each.requires_grad for each in parts):  # its backward would get only a shard's gradient
        raise InvalidArgument(
            "The model passes a sharded tensor to an autograd function of its own, or to reentrant checkpointing, "
            'which cannot be followed. Use mode="1d" without sequence_parallel.'
        )


def _changes_weights() -> InvalidArgument:
    return InvalidArgument(
        'The model changes a weight while it runs, or reads its .data, but has only a gathered copy. Use mode="1d".'
    )
