"""Keeping the replicas of a mesh in step, through PyTorch's DDP, ZeroRedundancyOptimizer and FSDP2."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardwise.autoshard.modules.frozen_weight import frozen_weights
from shardwise.autoshard.modules.skeleton import register_recorders
from shardwise.distributed.collectives import tensors
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.global_tensor import as_local
from shardwise.global_tensor.parameters import local_values
from shardwise.global_tensor.placements import AxisShard
from shardwise.nn.gradients import average_gradients, hook_gradient
from shardwise.nn.mesh_hooks import refuse_saving
from shardwise.nn.mesh_state import MeshState
from shardwise.nn.sharded import map_nested, up_to_date
from shardwise.tensors.module_tree import named_tensors, repeated_layers


class Replicas:
    """As it stands, a single one."""

    zero = 0
    is_accumulating = False  # whether the caller weighs the losses, and has the gradients averaged

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        return optimizer

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        former, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = former

    def rest(self) -> None:
        """Makes the model's parameters those that the optimizer has."""

    def average_the_rest(self) -> None:
        """Averages the gradients that their backward pass did not."""

    def after_shared_backward(self) -> None:
        if not self.is_accumulating:
            self.average_the_rest()

    def note_use(self, name: str) -> None:
        """That a parameter has got a gradient, which the next step must not pass over."""

    def settle_gradients(self) -> None:
        """Before they are measured or applied."""
        self.average_the_rest()


def replicas_of(state: MeshState, to_train: bool = False) -> Replicas:
    if to_train and state.mesh.dp > 1 and not state.replicas:
        raise InvalidArgument(f"With dp={state.mesh.dp}, call shardwise.train.prepare first.")
    return state.replicas or Replicas()


class Replicated(Replicas):
    """Stages 0 and 1."""

    def __init__(self, model: nn.Module, state: MeshState, zero: int) -> None:
        self._model, self._mesh, self.zero, self._is_synced = model, state.mesh, zero, True
        self._group = state.mesh.dp_group.torch_group(state.device)
        trained, forward = [each for each in model.parameters() if each.requires_grad], model.forward
        self._trained = set(trained)
        self._ddp = DistributedDataParallel(
            _Calling(forward, trained),
            process_group=self._group,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        self._ddp.register_comm_hook(None, self._average)
        for each in self._trained:
            each.register_post_accumulate_grad_hook(lambda _: setattr(self, "_is_synced", False))

        @functools.wraps(forward)
        def synced(*args: Any, **kwargs: Any) -> Any:
            return (self._ddp if torch.is_grad_enabled() else forward)(*args, **kwargs)

        model.forward = synced

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        def own_part(groups: list[dict[str, Any]], **_: Any) -> Optimizer:
            own = {each for group in groups for each in group["params"]}
            for parameter in optimizer.state.keys() - own:
                del optimizer.state[parameter]
            optimizer.param_groups = groups
            return optimizer

        if self.zero == 0:
            return optimizer
        constructor: Any = own_part
        sharded = _ShardedOptimizer(optimizer.param_groups, constructor, self._group, **optimizer.defaults)
        sharded.replicas = self._mesh.dp_group
        return sharded

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        with super().accumulating(is_last), contextlib.nullcontext() if is_last else self._ddp.no_sync():
            yield

    @as_local()
    def average_the_rest(self) -> None:
        """DDP sees one backward pass for each call of the model."""
        parameters = dict(self._model.named_parameters())
        own = {
            name
            for name, each in parameters.items()
            if each.grad is not None and not (self._is_synced and each in self._trained)
        }
        average_gradients(parameters, own, self._mesh.dp_group)
        self._is_synced = True

    def _average(self, _state: None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        """A sum that waits for a link overlaps the rest of the backward pass. One in shared memory needs the cores."""
        self._is_synced, values = True, bucket.buffer()
        if not values.is_cpu or (values.dtype == torch.float32 and not self._mesh.dp_group.shares_memory):
            return allreduce_hook(self._group, bucket)
        done = torch.futures.Future[Tensor]()
        done.set_result(torch.div(tensors.all_reduce(self._mesh.dp_group.cpu_group, values), self._mesh.dp, out=values))
        return done


class _ShardedOptimizer(ZeroRedundancyOptimizer):
    """On one host, the updated weights pass through shared memory, which is several times as fast as gloo."""

    replicas: Any
    _partition_parameters: Any

    def _broadcast_params_from_rank(self, rank: int) -> Any:
        weights = [each.data for group in self._partition_parameters()[rank] for each in group["params"]]
        is_plain = all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in weights)
        if not is_plain or not self.replicas.shares_memory:
            return super()._broadcast_params_from_rank(rank)  # type: ignore[misc]
        for each in weights:
            self.replicas.cpu_group.copy_from(rank, each.view(-1).numpy())
        return []


class _Calling(nn.Module):
    """What DDP wraps in the model's place, so that the model keeps its attributes and its names."""

    def __init__(self, forward: Callable[..., Any], parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.forward, self.trained = forward, nn.ParameterList(parameters)
        self.spare = nn.Parameter(parameters[0].new_zeros(1))  # DDP prints a warning if it finds none unused


class FullySharded(Replicas):
    """Stages 2 and 3."""

    def __init__(self, model: Any, state: MeshState, zero: int) -> None:
        self._model, self._mesh_state, self._group, self._uses = model, state, state.mesh.dp_group, Counter[str]()
        self.zero = zero
        mesh = DeviceMesh.from_group(self._group.torch_group(state.device), torch.device(state.device).type)
        quantized = set(frozen_weights(model))  # every replica keeps its own
        undivided = {each for each in model.parameters() if not each.ndim or not each.numel()} - quantized
        for each in undivided:
            hook_gradient(each, self._average)
        undivided |= quantized
        self._units: dict[str, Any] = {name: model.get_submodule(name) for name in [*_separate_layers(model), ""]}
        for path, unit in self._units.items():
            unit.register_forward_hook(lambda _unit, _args, output: map_nested(output, _hookable))
            fully_shard(unit, mesh=mesh, reshard_after_forward=zero == 3, ignored_params=undivided)
            unit.register_forward_pre_hook(
                lambda _unit, *given: map_nested(given, up_to_date), prepend=True, with_kwargs=True
            )
            unit.register_forward_pre_hook(functools.partial(self._watch, path))
        if hasattr(model, "set_reduce_scatter_unused_params"):  # replicas may use different experts
            model.set_reduce_scatter_unused_params(True)
        else:
            for unit in self._units.values():
                if group := unit._get_fsdp_state()._fsdp_param_group:
                    _reduce_unused_too(group)
        self._gathered: set[Tensor] = set()
        self._copies: dict[Tensor, tuple[int, bool]] = {}  # those that stand in for parameters now, and their state
        self._watched: set[str] = set()
        register_recorders(model)  # FSDP has changed its class
        refuse_saving(model)
        model._get_fsdp_state()._lazy_init()
        for unit in self._units.values():  # FSDP keeps its first tensors, so inference_mode must not make them
            unit.unshard()
            self._mark_parameters()
            self._gathered |= {each for each in unit.parameters() if local_values(each) is each} - undivided
            unit.reshard()
        self._mark_parameters()
        self._is_generating = False
        model.register_forward_pre_hook(self._before_forward, prepend=True)
        model.register_forward_hook(self._after_forward)
        model.zero_grad = self._at_rest(model.zero_grad)
        if hasattr(model, "generate"):
            model.generate = self._gathering_once(model.generate)

    def _mark_parameters(self) -> None:
        """FSDP has made new ones. Its DTensors know of the replicas, but not of the split within one."""

        def rows_of(tensor: Tensor) -> AxisShard | None:
            if not isinstance(tensor, DTensor):
                return None
            rows, size = range(len(tensor)), -(-len(tensor) // self._group.size)  # as torch.chunk divides
            ranges = tuple((rows[at * size : (at + 1) * size],) for at in range(self._group.size))
            return AxisShard(self._group, 0, ranges, len(tensor))

        self._mesh_state.make_all_global(self._model, rows_of)

    @as_local()
    def rest(self) -> None:
        for unit in self._units.values():
            unit.reshard()
        self._check_copies()

    @as_local()
    def settle_gradients(self) -> None:
        self.rest()
        uses = self._group.gather_objects(self._uses)
        for name, parameter in self._model.named_parameters():
            if isinstance(parameter, DTensor) and not any(name in each for each in uses):
                parameter.grad = None  # as in one process, where weight decay passes it over

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        optimizer.register_step_post_hook(lambda *_: self._uses.clear())
        return optimizer

    def _agree_on(self, call: str) -> None:
        """FSDP's own collectives would pair up with those of another call, or wait unnoticed."""
        if any(each != call for each in self._group.gather_objects(call)):
            raise ShardwiseError(
                f"Replica {self._group.index} is at {call}, and another is not. With zero=2 or 3 each "
                "holds a shard of the weights, so make the same calls on every rank, also to evaluate or generate."
            )

    @as_local()
    def _before_forward(self, *_: Any) -> None:
        self._check_copies()
        self._agree_on(f"a forward pass {'with' if torch.is_grad_enabled() else 'without'} gradients")

    def _after_forward(self, *_: Any) -> None:
        """Gathered copies stand in for the parameters until a backward pass, and changes to them would be lost."""
        expects_backward = torch.is_grad_enabled() and (self._model.training or self.is_accumulating)
        if not expects_backward and not self._is_generating:
            self.rest()
        elif expects_backward:
            self._copies = self._states_of_copies()

    @as_local()
    def _states_of_copies(self) -> dict[Tensor, tuple[int, bool]]:
        listed = nn.Module.named_parameters(self._model)
        return {each: (each._version, each.requires_grad) for _, each in listed if each in self._gathered}

    def _check_copies(self) -> None:
        copies, self._copies = self._copies, {}
        if any((each._version, each.requires_grad) != state for each, state in copies.items()):
            raise InvalidArgument(
                "With zero=2, the parameters are copies from a forward pass until its backward pass, so a change to "
                "one was lost. Make it after the backward pass, or call model.zero_grad() first."
            )

    def _at_rest(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            self.rest()
            return method(*args, **kwargs)

        return run

    def _gathering_once(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(generate)
        def run(*args: Any, **kwargs: Any) -> Any:
            self._agree_on("the start of generate")
            self._is_generating = True
            try:
                self._model.unshard()  # an encoder runs outside the model's forward
                result = generate(*args, **kwargs)
            finally:
                self._is_generating = False
                self.rest()
            self._agree_on("the end of generate")
            return result

        return run

    @as_local()
    def _watch(self, path: str, unit: nn.Module, _args: Any) -> None:
        """Gradients go to the gathered parameters, which FSDP makes when a unit first runs."""
        for name, parameter in nn.Module.named_parameters(unit, path):  # not as a grid presents them
            if local_values(parameter) is parameter and parameter.requires_grad and name not in self._watched:
                self._watched.add(name)
                parameter.register_hook(functools.partial(self._note_gradient, name))
                self._mesh_state.correct_gradient(name, parameter)

    def note_use(self, name: str) -> None:
        self._uses[name] += 1

    def _note_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.note_use(name)

    def _average(self, gradient: Tensor) -> Tensor:
        return tensors.all_reduce(self._group.cpu_group, gradient.clone()) / self._group.size


def _reduce_unused_too(group: Any) -> None:
    """For torch 2.11, where a replica leaves out the parameters without a gradient, and the collectives then differ."""
    post_backward = group.post_backward

    def run(*args: Any) -> None:
        with as_local():
            for each in group.fsdp_params:
                if each.unsharded_param.requires_grad and each.unsharded_param.grad is None:
                    each.unsharded_param.grad = torch.zeros_like(each.unsharded_param)
        post_backward(*args)

    group.post_backward = run


def _hookable(output: Tensor) -> Tensor:
    """A change in place would drop FSDP's hook from a view."""
    output = up_to_date(output)
    return output.clone() if output.requires_grad and output._is_view() else output


def _separate_layers(model: nn.Module) -> list[str]:
    """Those that share no parameter with the rest."""
    holders = Counter(id(tensor) for _, tensor in named_tensors(model))
    modules = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))

    def is_separate(layer: nn.Module) -> bool:
        inside = Counter(id(tensor) for _, tensor in named_tensors(layer))
        is_shared = any(modules[id(each)] > 1 and [*each.parameters()] for each in layer.modules())
        return not is_shared and all(holders[key] == count for key, count in inside.items())

    return [name for name in repeated_layers(model) if is_separate(model.get_submodule(name))]
