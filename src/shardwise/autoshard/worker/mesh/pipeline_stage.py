"""A stage on a mesh: what it takes from the stage before, and gives to the next."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.autoshard.modules.stage import Carried, Ended, Stage, refuse_generating
from shardwise.distributed.collectives.point_to_point import Neighbours
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.global_tensor import as_local, batch_shard_in, full_tensor
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.scope import is_called_by_script
from shardwise.global_tensor.tensor import from_local
from shardwise.nn.input_check import Samples, check_alike, samples_of
from shardwise.nn.mesh_state import MeshState
from shardwise.nn.randomness import other_states, set_other_states
from shardwise.nn.sharded import ShardedTensor, full_tensors, map_nested, shards_of, up_to_date
from shardwise.nn.sharded.placements import Shard
from shardwise.sharding.regions import paths_above


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor of a message. A shard goes to the like rank of the next stage, with its placements."""

    index: int
    shards: list[tuple[int, tuple[int, int], tuple[range, ...]]]
    rows: tuple[bool, BatchShard] | None  # whether the replicas divide them, and their placement without its group


class _Message(NamedTuple):
    outline: Carried
    tensors: list[Tensor]
    samples: Samples  # of what the first stage gave the model
    trail: list[list[bytes]]  # see `RngTracker.continuing`
    generators: bytes  # Python's and NumPy's, as the first stage had them before compute_loss


@dataclass
class Pass:
    """One micro-batch on this stage. The last stage's output is its loss."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    carried: Carried = field(default_factory=dict)  # first what came, and then the outline of what goes on
    samples: Samples = field(default_factory=dict)
    trail: list[list[bytes]] = field(default_factory=list)
    has_called: bool = False


class StageRunner:
    """After a fault, the stages go on with empty messages, so that none is left waiting. `finish` raises it on all.

    A rank that gets one computes nothing more, since the other ranks of its stage may not come to its collectives.
    """

    def __init__(self, model: Any, state: MeshState, layers: list[list[str]]) -> None:
        self._model, self._mesh_state, self._stages = model, state, state.mesh.pp_group
        self._stage, self.neighbours = Stage(model, layers, self._stages.index), Neighbours(self._stages)
        self._pass: Pass | None = None
        self._fault: Exception | None = None
        self._is_halted = False
        listed = {name for names in layers for name in names}
        self._outside_layers = [  # and the layers themselves: what every stage calls
            each for path, each in model.named_modules() if path and listed.isdisjoint(paths_above(path))
        ]
        self._forward = model.forward
        model.forward = functools.wraps(model.forward)(lambda *args, **kwargs: self._call(args, kwargs))
        model.parameters = self._unless_in_loss(model.parameters)
        model.named_parameters = self._unless_in_loss(model.named_parameters)
        if hasattr(model, "generate"):
            model.generate = refuse_generating

    def check_alike(self, batches: list[Samples]) -> None:
        by_stage = self._stages.gather_objects(batches)
        if len(set(counts := list(map(len, by_stage)))) > 1:
            raise InvalidArgument(f"The stages got {counts} micro-batches. Give all the ranks of a replica the same.")
        for each in zip(*by_stage, strict=True):
            check_alike(list(each), "Stages")

    def forward(self, loss_of: Callable[[], Tensor]) -> Pass:
        """`loss_of` calls the model, and on all but the last stage goes no further."""

        def leave(_model: Any, _args: Any, outputs: list[Tensor]) -> None:
            if not self._stage.is_last:
                step.outputs = outputs
                raise Ended

        def work() -> None:
            try:
                with self._model.register_forward_hook(leave):
                    step.outputs = [loss_of()]
            except Ended:
                return
            if not self._stage.is_last or not step.has_called:
                raise InvalidArgument("With pp, compute_loss must call the model itself, as in model(**batch).")

        self._between_neighbours(step := Pass(), work)
        return step

    def backward(self, step: Pass) -> None:
        gradients = [torch.ones(())] if self._stage.is_last else self.neighbours.receive(1)
        self._is_halted |= gradients is None
        pairs = [
            (output, gradient.to(output.device))
            for output, gradient in (() if self._is_halted else zip(step.outputs, gradients, strict=True))
            if output.requires_grad and gradient is not None
        ]
        if pairs:
            self._attempt(lambda: torch.autograd.backward([each for each, _ in pairs], [each for _, each in pairs]))
        if self._stages.index:
            own = [None if each.grad is None else each.grad.to("cpu", copy=True) for each in step.inputs]
            self.neighbours.send(-1, None if self._is_halted else own)

    def finish(self) -> None:
        self.neighbours.flush()
        fault, self._fault, self._is_halted = self._fault, None, False
        told = fault if isinstance(fault, ShardwiseError | None) else ShardwiseError(f"A stage raised {fault!r}.")
        faults, generators = zip(*self._stages.gather_objects((told, other_states())), strict=True)
        set_other_states(generators[0])  # so that the stages go on to shuffle alike
        for each in filter(None, [fault, *faults]):
            raise each

    def _unless_in_loss(self, listing: Callable[..., Any]) -> Callable[..., Any]:
        def listed(*args: Any, **kwargs: Any) -> Any:
            if self._pass and is_called_by_script(depth=1):
                raise InvalidArgument(
                    "With pp, a rank has only its stage's parameters, so a penalty would leave out the others. Use the "
                    "optimizer's weight_decay."
                )
            return listing(*args, **kwargs)

        return listed

    def _call(self, args: Any, kwargs: Any) -> Any:
        if (step := self._pass) is None:
            return self._evaluate(args, kwargs)
        if step.has_called:
            raise InvalidArgument("With pp, compute_loss may call the model only once. Join its inputs into one batch.")
        step.has_called = True
        own = _usable_samples(args, kwargs)
        step.samples = step.samples if self._stages.index else own
        check_alike([step.samples, *[{}] * (self._stages.index - 1), own], "Stages")  # compute_loss may have drawn them
        with self._mesh_state.rng.continuing(step.trail, self._outside_layers):
            result = self._stage.run(self._forward, args, kwargs, step.carried)
        if self._stage.is_last:
            return result
        step.carried, parts = _taken_apart(result)
        return parts

    def _evaluate(self, args: Any, kwargs: Any) -> Any:
        """Every stage gets the output."""
        if torch.is_grad_enabled():
            raise InvalidArgument(
                "With pp, gradients come from shardwise.train.forward_backward(model, micro_batches). "
                "To evaluate, call the model under torch.no_grad()."
            )

        def work() -> None:
            result = self._call(args, kwargs)
            step.outputs = (
                [_on("cpu", map_nested(full_tensors(result), full_tensor))] if self._stage.is_last else result
            )

        self._between_neighbours(step := Pass(), work)
        own = step.outputs[0] if self._stage.is_last and step.outputs else None, self._mesh_state.rng.all_states()
        self.finish()
        output, states = self._stages.gather_objects(own)[-1]
        self._mesh_state.rng.set_all_states(*states)
        return _on(self._mesh_state.device, output)

    def _between_neighbours(self, step: Pass, work: Callable[[], None]) -> None:
        came = self.neighbours.receive(-1) if self._stages.index else _Message({}, [], {}, [], other_states())
        self._is_halted |= came is None
        if not self._is_halted:
            device = self._mesh_state.device
            step.inputs = [each.detach().to(device).requires_grad_(each.requires_grad) for each in came.tensors]
            step.carried = tree_map_only(_Slot, functools.partial(self._restored, step.inputs), came.outline)
            step.samples, step.trail, self._pass = came.samples, came.trail, step
            set_other_states(came.generators)
            self._attempt(work)
            self._pass = None
        if not self._stage.is_last:
            message = step.carried, list(map(_copied, step.outputs)), step.samples, step.trail
            self.neighbours.send(1, None if self._is_halted else _Message(*message, came.generators))

    def _restored(self, inputs: Sequence[Tensor], slot: _Slot) -> Any:
        context = self._mesh_state.mesh.context
        shards = tuple(Shard(axis, context.group(*group), runs) for axis, group, runs in slot.shards)
        tensor = ShardedTensor.from_local(inputs[slot.index].view_as(inputs[slot.index]), shards, self._mesh_state.rng)
        if slot.rows is None:
            return tensor
        return from_local(tensor, slot.rows[1]._replace(group=self._mesh_state.mesh.dp_group if slot.rows[0] else None))

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._fault, self._is_halted = error, True


def _usable_samples(args: Any, kwargs: Any) -> Samples:
    """An input that was made with another stage's weights is NaN here, which a sample has as zeros."""
    samples = samples_of(args, kwargs).items()
    return {name: each for name, each in samples if not isinstance(each[1], np.ndarray) or each[1].any()}


def _taken_apart(carried: Carried) -> tuple[Carried, list[Tensor]]:
    parts: list[Tensor] = []

    def slot(tensor: Tensor) -> _Slot:
        tensor, rows = up_to_date(tensor), batch_shard_in(tensor)
        with as_local():
            parts.append(tensor.view_as(tensor))
        shards = [(shard.axis, (shard.group.size, shard.group.stride), shard.runs) for shard in shards_of(tensor)]
        return _Slot(len(parts) - 1, shards, rows and (rows.group is not None, rows._replace(group=None)))

    return tree_map_only(Tensor, slot, carried), parts


def _copied(tensor: Tensor) -> Tensor:
    """Or a view would be pickled with all of its base."""
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _on(device: str, output: Any) -> Any:
    return map_nested(output, lambda each: each.to(device))
