"""What is known about a rank's shard of a module on a mesh."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.distributed.rank_mesh import RankMesh
from shardwise.errors import InvalidArgument
from shardwise.global_tensor import as_local
from shardwise.global_tensor.collectives import all_reduce, local_map
from shardwise.global_tensor.dispatch import OF_MODEL
from shardwise.global_tensor.parameters import make_global
from shardwise.global_tensor.placements import AxisShard, WeightShard
from shardwise.nn.gradients import average_gradients, correction, has_users_hooks, hook_gradient
from shardwise.nn.grid import residual_shards
from shardwise.nn.input_check import Samples
from shardwise.nn.layers import find_layers
from shardwise.nn.randomness import RngTracker
from shardwise.nn.sharded import ShardedTensor, local_shard, shape_of, shards_of, up_to_date
from shardwise.nn.sharded.placements import Logits, Shard, Shards, shard_axis
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.regions import Split, Weight, extent, owner_of
from shardwise.tensors.module_tree import named_tensors

ATTRIBUTE = "_shardwise"
RUNS_AS = "_shardwise_runs_as"  # on a copy of a module: the original, through whose wiring it runs
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?![^.])")  # PEFT's


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """A sum over the ranks is no operation of the model's."""
    with torch._C.DisableTorchFunction():
        yield


@dataclass
class MeshState:
    mesh: RankMesh
    device: str
    splits: dict[str, Split]
    plan: ModulePlan | None = None  # None for a model that is made of parallel layers
    blocks: dict[str, Shards] = field(default_factory=dict)  # how a grid divides the plan's shards further
    holders: dict[str, tuple[int, ...]] = field(default_factory=dict)  # see `stages_of`
    model: Any = field(default=None, repr=False)  # all names are relative to it, also once a PeftModel wraps it
    stage: Any = None  # with pp above 1
    outline: Any = None  # the whole module, on the meta device
    add_files: Callable[[Path], object] | None = None  # its tokenizer and the like
    untrained: list[str] = field(default_factory=list)
    splits_loss: bool = False
    is_autocast: bool = False
    splits_sequence: bool = False
    checkpoints_layers: bool = False
    divided_sums: set[str] = field(default_factory=set)  # modules whose sums stay divided among those who add them
    takes_any_batch: bool = False  # on a grid; the rows of one that does not fit then stay together
    lora: Any = None  # its `Adapters`, if it has any
    replicas: Any = None  # once it is prepared
    is_half_prepared: bool = False
    steps_on_wholes: bool = False  # whether the optimizer must see its parameters as all other code does
    open_forwards: int = 0
    _is_entered: bool = False
    _averaged_pass: int = -1

    @property
    def rng(self) -> RngTracker:
        return RngTracker(self.mesh, self.device)

    @property
    def is_running(self) -> bool:
        return self._is_entered or torch._C._current_graph_task_id() != -1  # checkpointed layers run again in backward

    @contextlib.contextmanager
    def entered(self, is_training: bool, inputs: Samples, is_divided: bool = False) -> Iterator[None]:
        self._is_entered = True
        try:
            with self.rng.entered(is_training, inputs, is_divided):
                yield
        finally:
            self._is_entered = False

    def stages_of(self, name: str) -> Sequence[int]:
        """Those that hold a tensor. The first has the values to save."""
        return self.holders.get(name, range(self.mesh.pp))

    def planned_name(self, name: str) -> str:
        """What a tensor or a module was called before PEFT wrapped or copied it."""
        return name if not self.plan or name in self.plan.weights else _WRAPPERS.sub("", name)

    def planned(self, name: str) -> Weight | None:
        return self.plan.weights.get(self.planned_name(name)) if self.plan else None

    def split_size(self, name: str) -> int:
        """The whole size of the axis that the plan splits. LoRA's matrices and parallel layers are in no plan."""
        split, planned = self.splits[name], self.planned(name)
        return planned.shape[split.axis] if planned else extent(split.ranges)

    def modules_of_style(self, style: str) -> set[str]:
        return {owner_of(name) for name, split in self.splits.items() if split.style == style}

    def correct_gradient(self, name: str, parameter: Tensor) -> None:
        if OF_MODEL in vars(parameter):
            return
        if self.plan and self.mesh.tp > 1:  # parallel layers see to their own
            sharded_by = [shard.group for shard in self.blocks.get(name, ())]
            hook_gradient(parameter, correction(self.splits.get(name), self.mesh, sharded_by))
        if self.mesh.dp > 1:
            hook_gradient(parameter, partial(self._between_replicas, parameter))
        vars(parameter)[OF_MODEL] = bool(self.plan and self.mesh.tp > 1) + (self.mesh.dp > 1)

    def _between_replicas(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Where the replicas have computed a loss together, DDP may not have seen it, or not be there yet."""
        replicas, task = self.mesh.dp_group, torch._C._current_graph_task_id()
        if replicas.backward_pass != task:
            return gradient
        try:
            torch._C._will_engine_execute_node(torch._C._current_autograd_node())
        except RuntimeError:  # for a leaf, only in `torch.autograd.grad`, whose results never reach `.grad`
            return replicas.all_reduce(gradient) / replicas.size
        if self._averaged_pass != task:
            self._averaged_pass, queue = task, torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._average))  # behind DDP's and FSDP's, which may be queued later
        return replicas.all_reduce(gradient) / replicas.size if has_users_hooks(parameter) else gradient

    @as_local()
    def _average(self) -> None:
        if self.replicas:
            self.replicas.after_shared_backward()
            return
        parameters = dict(self.model.named_parameters())
        names = {name for name, each in parameters.items() if each.grad is not None}
        average_gradients(parameters, names, self.mesh.dp_group)

    @as_local()
    def make_global(
        self, name: str, tensor: Tensor, readers: tuple[nn.Module, ...] = (), rows: AxisShard | None = None
    ) -> None:
        """So that code outside the model sees it whole. `rows` is how ZeRO divides it further."""
        heads, split, steps = self.mesh.head_group, self.splits.get(name), []
        if split and split.ranges and heads.size > 1:
            steps.append(AxisShard(heads, split.axis, split.ranges, self.split_size(name)))
        for shard in self.blocks.get(name, ()):
            steps.append(AxisShard(shard.group, shard.axis, tuple((run,) for run in shard.runs), shard.size))
        first_of = heads if split and split.style == "once" and heads.size > 1 else None
        if steps or first_of or rows or self.stage:
            steps += filter(None, [rows])
            placement = WeightShard(tuple(steps), first_of, not self.plan and not rows, bool(self.stage))
            make_global(tensor, placement, readers)

    def make_all_global(
        self,
        model: nn.Module,
        rows_of: Callable[[Tensor], AxisShard | None] = lambda _: None,
        only: Container[Tensor] | None = None,
    ) -> None:
        """A head or a table is sharded only for its own layer, since other code often reads it."""
        tables, names = self.modules_of_style("embedding") | self.modules_of_style("gathered"), defaultdict(list)
        for name, tensor in named_tensors(model):
            if only is None or tensor in only:
                names[tensor].append(name)
        for tensor, own in names.items():
            owners = set(map(owner_of, own))
            modules = map(model.get_submodule, owners if owners & tables else ())
            readers = tuple(vars(each).get(RUNS_AS, each) for each in modules)
            name = next((each for each in own if each in self.splits), own[0])
            self.make_global(name, tensor, readers, rows_of(tensor))

    def reduce(self, own: Tensor, site: str, is_statistic: bool = False, /) -> Any:
        if not is_statistic:
            self.rng.turn(is_split=False)
        return local_map(lambda each: self._reduce(each, site), own)

    def defer(self, own: Tensor, split: Split) -> Any:
        return local_map(lambda each: self._defer(each, split), own)

    @_unwatched()
    def _reduce(self, term: Tensor, site: str) -> Any:
        heads, term = self.mesh.head_group, up_to_date(term)
        with as_local():
            shards = self.residual_shards(shape_of(term)) if site in self.divided_sums else shards_of(term)
            others = tuple(shard for shard in shards if shard.group is not heads)
            own, last = local_shard(term, others), next((shard for shard in shards if shard.group is heads), None)
            total = last.reduce_scatter(own) if last else all_reduce(heads, own)
            return ShardedTensor.from_local(total, shards, self.rng)

    @_unwatched()
    def _defer(self, own: Tensor, split: Split) -> Any:
        heads, runs = self.mesh.head_group, tuple(run for ranges in split.ranges for run in ranges)
        is_in_order = len(runs) == heads.size and all(a.stop == b.start for a, b in pairwise(runs))
        gives_loss = self.splits_loss and torch.is_grad_enabled()
        if not (gives_loss or self.mesh.is_grid) or not is_in_order or min(map(len, runs)) < 2:
            return None
        own = up_to_date(own)
        with as_local():
            rows = tuple(shard for shard in shards_of(own) if shard.axis < own.ndim - 1)
            classes = Shard(own.ndim - 1, heads, runs, logits=Logits() if gives_loss else None)
            own = local_shard(own, rows)
            return ShardedTensor.from_local(own.view_as(own), (*rows, classes), self.rng)

    def residual_shards(self, shape: Sequence[int]) -> Shards:
        """Of the residual stream: a grid's, or else by position."""
        if self.mesh.is_grid:
            return residual_shards(shape, self.mesh)
        is_long = len(shape) == 3 and shape[1] >= 2 * self.mesh.tp
        return shard_axis(1, shape[1], [self.mesh.head_group]) if is_long and torch.is_grad_enabled() else ()


def mesh_state_of(model: object) -> MeshState:
    if not isinstance(model, nn.Module):
        raise InvalidArgument(
            f"Give the module that shardwise.load(..., mesh=mesh) returns, not a {type(model).__name__}."
        )
    if ATTRIBUTE not in vars(model):
        if any(ATTRIBUTE in vars(each) for each in model.modules()):
            raise InvalidArgument(
                f"{type(model).__name__} wraps a module that is on a mesh. Give that module itself, or split the "
                "whole with shardwise.parallelize."
            )
        mesh, splits = find_layers(model)
        if mesh is None:
            raise InvalidArgument(
                f"{type(model).__name__} is not on a mesh. Give mesh= to shardwise.load or shardwise.parallelize."
            )
        vars(model)[ATTRIBUTE] = MeshState(mesh, str(next(model.parameters()).device), splits, model=model)
    state: MeshState = vars(model)[ATTRIBUTE]
    return state
