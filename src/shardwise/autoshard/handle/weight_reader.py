"""Reading a module's tensors back from its ranks: the questions, a rank's answers, and the whole tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from shardwise.autoshard.handle.fingerprints import Fingerprint, agree, fingerprint
from shardwise.autoshard.modules.int8 import Int8Weight
from shardwise.errors import ShardwiseError, explained
from shardwise.parts.channels import indices_of, select
from shardwise.quantization.codes import BLOCK, QuantFormat, blocks_in
from shardwise.quantization.tensors import GroupedTensor
from shardwise.sharding.plan import Plan
from shardwise.sharding.ranges import Ranges, runs_of, total_length
from shardwise.tensors.dtypes import READABLE, Array, dtype_name
from shardwise.tensors.module_tree import is_transformers, named_tensors
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.torch_arrays import to_array
from shardwise.tensors.views import Transposed


@dataclass(frozen=True)
class Piece:
    name: str
    part: str | None  # of an int8 matrix: "codes" or "scales"
    selection: Sequence[Ranges]  # of what the rank holds


@dataclass(frozen=True)
class Held:
    """An entry of a rank's state_dict."""

    name: str  # its first, which the plan knows
    shape: tuple[int, ...]
    dtype: str
    fingerprints: list[Fingerprint]  # of a buffer


Questions = Mapping[int, Piece | None]  # for some ranks; None asks what a rank holds
Ask = Callable[[Questions], list[Any]]  # gives every rank's answer


class Holdings:
    """A rank's side. Calls may have changed its buffers, so it lists them anew for each save."""

    def __init__(self, model: nn.Module, rank: int) -> None:
        self._model, self._rank, self._tensors = model, rank, dict[str, Tensor]()
        self._as_loaded = self._versions()

    def answer(self, questions: Questions) -> Array | dict[str, Held] | ShardwiseError | None:
        if self._rank not in questions:
            return None
        if (piece := questions[self._rank]) is None:
            try:
                with explained("The state_dict cannot be made"):
                    return self._list()
            except ShardwiseError as error:  # raised here, it would end the ranks
                return error
        return self._read(piece)

    def _read(self, piece: Piece) -> Array:
        tensor: Any = self._tensors[piece.name]
        return to_array(select(getattr(tensor.held, piece.part) if piece.part else tensor, piece.selection))

    def _list(self) -> dict[str, Held]:
        for name, _ in sorted(self._versions() - self._as_loaded) if is_transformers(self._model) else ():
            raise ShardwiseError(  # as RWKV does, which would rescale the saved weights a second time
                f"The model has changed {name} while it ran, so a saved copy could give other results. "
                "Load it again, and save it before its first call."
            )
        self._tensors = dict(named_tensors(self._model))
        first_names = {id(tensor): name for name, tensor in reversed(self._tensors.items())}
        listed = {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if id(tensor) not in first_names:
                raise ShardwiseError(f"{name} of the state_dict is no parameter or buffer, so it cannot be saved.")
            if (dtype := dtype_name(tensor.dtype)) not in READABLE:
                raise ShardwiseError(f"{name} has the dtype {dtype}, which cannot be saved.")
            listed[name] = Held(first_names[id(tensor)], tuple(tensor.shape), dtype, self._fingerprints(tensor))
        return listed

    def _fingerprints(self, tensor: Tensor) -> list[Fingerprint]:
        return [] if isinstance(tensor, nn.Parameter) else [fingerprint(tensor)]

    def _versions(self) -> set[tuple[str, int]]:
        parameters = self._model.named_parameters()
        return {(name, each._version) for name, each in parameters if not isinstance(each, Int8Weight)}


def whole_tensors(plan: Plan, ask: Ask, widen: bool) -> tuple[dict[str, TensorSource], dict[str, str]]:
    """The state_dict, where tied names have the same source, and its dtypes. Nothing is read yet."""
    lists = ask(dict.fromkeys(range(plan.tp)))
    for error in (each for each in lists if isinstance(each, ShardwiseError)):
        raise error
    state = lists[0].items()
    sources = {held.name: _whole(plan, ask, [each[name] for each in lists], widen) for name, held in state}
    return {name: sources[held.name] for name, held in state}, {name: held.dtype for name, held in state}


def _whole(plan: Plan, ask: Ask, by_rank: list[Held], widen: bool) -> TensorSource:
    name, shape, split = by_rank[0].name, by_rank[0].shape, plan._splits.get(by_rank[0].name)
    axis, ranges = (split.axis, split.ranges) if split else (0, ())  # rank 0 has the true values of a "once" bias
    if ranges:
        shape = plan._weights[name].shape
        is_sound = all(held.shape == plan._tensor(name).local_shape(rank) for rank, held in enumerate(by_rank))
        is_sound &= len(indices_of(sum(ranges, ())).unique()) == shape[axis]
    else:
        is_sound = bool(split) or all(agree(by_rank[0].fingerprints, held.fingerprints) for held in by_rank)
    if not is_sound:
        raise ShardwiseError(f"What the ranks hold of {name} does not make one whole tensor. Save it from tp=1.")
    inputs = plan._weights[name].int8_axis if name in plan._weights else None
    if inputs is None:
        return _Gathered(ask, name, None, shape, axis, ranges)
    if axis == inputs:  # a rank has every block that its inputs touch
        ranges = tuple(runs_of((indices_of(own) // BLOCK).unique().tolist()) for own in ranges)
    blocks, axis = (shape[1 - inputs], blocks_in(shape[inputs])), int(axis == inputs)
    codes = _Gathered(ask, name, "codes", (*blocks, BLOCK), axis, ranges)
    scales = _Gathered(ask, name, "scales", blocks, axis, ranges)
    matrix = GroupedTensor((blocks[0], shape[inputs]), QuantFormat("int8"), codes, scales, None, BLOCK)
    return Transposed(matrix, 0, 1 - inputs) if widen else matrix  # a view of it gives floats


@dataclass(frozen=True, eq=False)
class _Gathered:
    ask: Ask
    name: str
    part: str | None
    shape: tuple[int, ...]
    axis: int
    ranges: tuple[Ranges, ...]  # by rank; none if the first has it all

    @cached_property
    def _places(self) -> Array:
        """For each index of the split axis, the first rank that has it, and its index there."""
        places = np.empty((2, self.shape[self.axis]), np.int32)
        for rank, own in reversed(list(enumerate(self.ranges))):
            places[0, indices_of(own).numpy()] = rank
            places[1, indices_of(own).numpy()] = np.arange(total_length(own))
        return places

    def read(self, selection: Sequence[Ranges]) -> Array:
        if not self.ranges or not total_length(selection[self.axis]):
            return np.asarray(self.ask({0: Piece(self.name, self.part, selection)})[0])
        ranks, indices = self._places[:, indices_of(selection[self.axis]).numpy()]
        before, after = selection[: self.axis], selection[self.axis + 1 :]
        questions = {
            rank: Piece(self.name, self.part, [*before, runs_of(indices[ranks == rank].tolist()), *after])
            for rank in np.unique(ranks).tolist()
        }
        by_rank = np.concatenate([each for each in self.ask(questions) if each is not None], self.axis)
        values: Array = by_rank.take(ranks.argsort(kind="stable").argsort(), self.axis)
        return values
