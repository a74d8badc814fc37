"""What is known about a rank's part of a module on a mesh."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.collectives.mesh import Mesh
from shardwise.errors import InvalidArgument
from shardwise.nn.gradients import summed
from shardwise.nn.layers import find_layers
from shardwise.nn.randomness import Streams
from shardwise.nn.samples import Samples
from shardwise.nn.sharded import Cut, Sharded
from shardwise.sharding.plan import Plan
from shardwise.sharding.regions import Split

ATTRIBUTE = "_shardwise"


@dataclass
class Placed:
    mesh: Mesh
    device: str
    splits: dict[str, Split]
    plan: Plan | None = None  # None for a model that is made of parallel layers
    outline: Any = None  # the whole module, on the meta device
    add_files: Callable[[Path], object] | None = None  # its tokenizer and the like
    untrained: list[str] = field(default_factory=list)
    splits_loss: bool = False
    sequence_sums: set[str] = field(default_factory=set)  # rows whose sums stay divided along the sequence
    lora: Any = None
    replicas: Any = None  # once it is prepared
    is_half_prepared: bool = False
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

    def reduce(self, partial: Tensor, site: str, is_statistic: bool = False, /) -> Tensor:
        if not is_statistic:
            self.streams.turn(is_split=False)
        if site in self.sequence_sums and (cut := self.sequence_cut(partial)):
            return cut.summed(partial)
        return summed(self.mesh, partial)

    def defer(self, own: Tensor, split: Split) -> Tensor | None:
        runs = [run for ranges in split.ranges for run in ranges]
        is_in_order = len(runs) == self.mesh.tp and all(a.stop == b.start for a, b in pairwise(runs))
        if self.splits_loss and is_in_order and min(map(len, runs)) > 1 and torch.is_grad_enabled():
            return Sharded.of(own, Cut(self.streams, -1, runs))
        return None

    def sequence_cut(self, hidden: Tensor) -> Cut | None:
        """Autograd would broadcast a part of one position, where it must notice a wrong shape."""
        if torch.is_grad_enabled() and hidden.ndim == 3 and hidden.shape[1] >= 2 * self.mesh.tp:
            return Cut.even(self.streams, -2, hidden.shape[1])
        return None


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
