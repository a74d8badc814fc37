"""What is known about a rank's part of a module on a mesh."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.collectives.mesh import Mesh
from shardwise.errors import InvalidArgument
from shardwise.nn.cuts import Cut, Cuts, Logits, divide
from shardwise.nn.gradients import correct_gradient, summed
from shardwise.nn.grid import stream_cuts
from shardwise.nn.layers import find_layers
from shardwise.nn.randomness import Streams
from shardwise.nn.samples import Samples
from shardwise.nn.sharded import Sharded, as_parts, current, cuts_of, part_for, shape_of
from shardwise.sharding.plan import Plan
from shardwise.sharding.regions import Split, owner_of

ATTRIBUTE = "_shardwise"


@dataclass
class Placed:
    mesh: Mesh
    device: str
    splits: dict[str, Split]
    plan: Plan | None = None  # None for a model that is made of parallel layers
    blocks: dict[str, Cuts] = field(default_factory=dict)  # how a grid divides the plan's slices further
    holders: dict[str, tuple[int, ...]] = field(default_factory=dict)  # see `stages_of`
    stage: Any = None  # with pp above 1
    outline: Any = None  # the whole module, on the meta device
    add_files: Callable[[Path], object] | None = None  # its tokenizer and the like
    untrained: list[str] = field(default_factory=list)
    splits_loss: bool = False
    divided_sums: set[str] = field(default_factory=set)  # modules whose sums stay divided among those who add them
    takes_any_batch: bool = False  # on a grid; the rows of one that does not fit then stay together
    lora: Any = None
    replicas: Any = None  # once it is prepared
    is_half_prepared: bool = False
    open_forwards: int = 0
    _is_entered: bool = False

    @property
    def streams(self) -> Streams:
        return Streams(self.mesh, self.device)

    @property
    def is_running(self) -> bool:
        return self._is_entered or torch._C._current_graph_task_id() != -1  # checkpointed layers run again in backward

    @contextlib.contextmanager
    def entered(self, is_training: bool, inputs: Samples) -> Iterator[None]:
        self._is_entered = True
        try:
            with self.streams.entered(is_training, inputs):
                yield
        finally:
            self._is_entered = False

    def stages_of(self, name: str) -> Sequence[int]:
        """Those that hold a tensor. The first has the values to save."""
        return self.holders.get(name, range(self.mesh.pp))

    def modules_of_style(self, style: str) -> set[str]:
        return {owner_of(name) for name, split in self.splits.items() if split.style == style}

    def correct_gradient(self, name: str, parameter: Tensor) -> None:
        correct_gradient(parameter, self.splits.get(name), self.mesh, [cut.line for cut in self.blocks.get(name, ())])

    def reduce(self, partial: Tensor, site: str, is_statistic: bool = False, /) -> Any:
        if not is_statistic:
            self.streams.turn(is_split=False)
        heads, partial = self.mesh._heads, current(partial)
        with as_parts():
            cuts = self.stream_cuts(shape_of(partial)) if site in self.divided_sums else cuts_of(partial)
            others = tuple(cut for cut in cuts if cut.line is not heads)
            own, last = part_for(partial, others), next((cut for cut in cuts if cut.line is heads), None)
            return Sharded.of(last.summed(own) if last else summed(heads, own), cuts, self.streams)

    def defer(self, own: Tensor, split: Split) -> Any:
        heads, runs = self.mesh._heads, tuple(run for ranges in split.ranges for run in ranges)
        is_in_order = len(runs) == heads.size and all(a.stop == b.start for a, b in pairwise(runs))
        gives_loss = self.splits_loss and torch.is_grad_enabled()
        if not (gives_loss or self.mesh._is_grid) or not is_in_order or min(map(len, runs)) < 2:
            return None
        own = current(own)
        with as_parts():
            rows = tuple(cut for cut in cuts_of(own) if cut.axis < own.ndim - 1)
            classes = Cut(own.ndim - 1, heads, runs, logits=Logits() if gives_loss else None)
            own = part_for(own, rows)
            return Sharded.of(own.view_as(own), (*rows, classes), self.streams)

    def stream_cuts(self, shape: Sequence[int]) -> Cuts:
        """Of the residual stream: a grid's, or else by position."""
        if self.mesh._is_grid:
            return stream_cuts(shape, self.mesh)
        is_long = len(shape) == 3 and shape[1] >= 2 * self.mesh.tp
        return divide(1, shape[1], [self.mesh._heads]) if is_long and torch.is_grad_enabled() else ()


def placement_of(model: object) -> Placed:
    if not isinstance(model, nn.Module):
        raise InvalidArgument(
            f"Give the module that shardwise.load(..., mesh=mesh) returns, not a {type(model).__name__}."
        )
    if ATTRIBUTE not in vars(model):
        if any(ATTRIBUTE in vars(each) for each in model.modules()):
            raise InvalidArgument(
                f"{type(model).__name__} wraps a module that is on a mesh. Give that module itself, or split the "
                "whole with shardwise.parallelize. For LoRA, use shardwise.train.add_lora."
            )
        mesh, splits = find_layers(model)
        if mesh is None:
            raise InvalidArgument(
                f"{type(model).__name__} is not on a mesh. Give mesh= to shardwise.load or shardwise.parallelize."
            )
        vars(model)[ATTRIBUTE] = Placed(mesh, str(next(model.parameters()).device), splits)
    placed: Placed = vars(model)[ATTRIBUTE]
    return placed
